"""Networks on disk: our folders of safetensors and JSON, and NVIDIA's pickles. Loading is strict and runs no code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from podia.config import Config
from podia.errors import InputError
from podia.models.cgnerf.discriminator import Critic, CriticConfig
from podia.models.cgnerf.generator import CgNerf, CgNerfConfig
from podia.models.devices import CPU, place
from podia.models.eg3d import nvidia
from podia.models.eg3d.decode import PlaneAxes
from podia.models.eg3d.discriminator import Discriminator, DiscriminatorConfig
from podia.models.eg3d.generator import Generator, GeneratorConfig
from podia.models.eg3d.unpickle import unpickle

FORMAT = 1
MAX_PICKLE_BYTES = 2**31  # five times the published ones

Network = TypeVar("Network", Generator, Discriminator, CgNerf, Critic)


def save_network(
    network: Generator | Discriminator | CgNerf | Critic, folder: Path, dtype: torch.dtype = torch.float32
) -> None:
    """Writes generator.json and generator.safetensors, or the same under another class's name."""
    stem = folder / type(network).__name__.lower()
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.to(CPU, dtype).contiguous() for name, tensor in network.state_dict().items()}
    save_file(tensors, stem.with_suffix(".safetensors"))
    record = {"format": FORMAT, "config": network.config.model_dump(mode="json")}
    stem.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


class Snapshot:
    """A pickle or a folder that holds a generator, a discriminator or both."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def generator(self, device: torch.device = CPU, plane_axes: PlaneAxes | None = None) -> Generator:
        """`plane_axes` is for NVIDIA's `fixed_triplanes` branch, whose files name a layout that they do not use."""
        with self._naming_faults():
            if self.path.is_dir():
                config, tensors = self._saved("generator", GeneratorConfig)
            else:
                config, tensors = (
                    nvidia.generator_config(self._pickled["G_ema"]),
                    nvidia.weights(self._pickled["G_ema"]),
                )
            config = config.model_copy(update={"plane_axes": plane_axes or config.plane_axes})
            return _assemble(Generator, config, tensors, device)

    def discriminator(self, device: torch.device = CPU) -> Discriminator:
        with self._naming_faults():
            if self.path.is_dir():
                config, tensors = self._saved("discriminator", DiscriminatorConfig)
            else:
                config, tensors = nvidia.discriminator_config(self._pickled["D"]), nvidia.weights(self._pickled["D"])
            return _assemble(Discriminator, config, tensors, device)

    def cgnerf(self, device: torch.device = CPU) -> CgNerf:
        with self._naming_faults():
            return _assemble(CgNerf, *self._saved("cgnerf", CgNerfConfig), device)

    def critic(self, device: torch.device = CPU) -> Critic:
        with self._naming_faults():
            return _assemble(Critic, *self._saved("critic", CriticConfig), device)

    @cached_property
    def _pickled(self) -> Any:
        if self.path.stat().st_size > MAX_PICKLE_BYTES:
            raise InputError(f"it is larger than {MAX_PICKLE_BYTES >> 30} GiB, the limit for a pickle")
        return unpickle(self.path.read_bytes())

    def _saved(self, name: str, kind: type[Config]) -> tuple[Any, dict[str, Tensor]]:
        if not (self.path / f"{name}.json").exists():
            raise InputError(f"it holds no {name}.json")
        record = json.loads((self.path / f"{name}.json").read_bytes())
        if record["format"] != FORMAT:
            raise InputError(f"it has format {record['format']}, which needs a newer podia")
        return kind.model_validate(record["config"]), load_file(self.path / f"{name}.safetensors")

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError, SafetensorError) as error:
            raise InputError(f"Cannot load {self.path}: {error}.") from error
        except KeyError as error:
            raise InputError(f"Cannot load {self.path}: it lacks {error}, so it is not a whole EG3D model.") from error
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"Cannot load {self.path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from error
        except (TypeError, ValueError, AttributeError, IndexError, RecursionError) as error:
            raise InputError(f"Cannot load {self.path}: it is not an EG3D model ({error}).") from error


def _assemble(network_class: type[Network], config: Any, tensors: dict[str, Tensor], device: torch.device) -> Network:
    with torch.device("meta"):
        network = network_class(config)
    expected = network.state_dict()
    for name, tensor in expected.items():
        if tensors[name].shape != tensor.shape:
            raise InputError(f"{name} has shape {list(tensors[name].shape)}, not {list(tensor.shape)}")
        if not tensors[name].isfinite().all():
            raise InputError(f"{name} holds NaN or infinite values")
    if extra := sorted(tensors.keys() - expected.keys()):
        raise InputError(f"it has the tensor {extra[0]}, which is no part of EG3D")
    network.load_state_dict(
        {name: tensor.to(torch.float32, copy=True) for name, tensor in tensors.items()}, assign=True
    )
    return place(network, device).eval().requires_grad_(False)
