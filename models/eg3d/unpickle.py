"""Reads NVIDIA's pickles as inert data. Every name in the file resolves to a stand-in from here, or is refused."""

import io
import math
import pickle
import pickletools
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from podia.errors import InputError

MAX_MODULES = 2000
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C


class Record(dict[Any, Any]):
    """Any dict or object of the file. An object's attributes are its items."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)

    def walk(self) -> Iterator[tuple[str, Any]]:
        """The parameters and buffers of a module, by their dotted names."""
        modules = [("", self)]
        for prefix, module in modules:
            yield from (
                (prefix + name, x) for name, x in (module["_parameters"] | module["_buffers"]).items() if x is not None
            )
            modules += [(f"{prefix}{name}.", child) for name, child in module["_modules"].items() if child is not None]
            if len(modules) > MAX_MODULES:  # a few shared or circular ones would otherwise unfold without end
                raise InputError(f"it has over {MAX_MODULES} modules, far more than EG3D")

    def child(self, path: str) -> "Record":
        for name in path.split("."):
            self = self["_modules"][name]
        return self


class Sealed(NamedTuple):
    """A tensor out of the file's reach. A pickle can index any object that it is given, or set its state."""

    tensor: Tensor


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.format = {"f8": "<d", "f4": "<f", "i8": "<q"}[code]

    def __setstate__(self, state: object) -> None:
        pass


def _storage(data: bytes) -> Sealed:
    """torch's legacy format: five pickles, a count and the elements. torch itself would run whatever these name."""
    stream = io.BytesIO(data)
    magic, _, system, count, _ = (_Reader(stream).read() for _ in range(5))
    if magic != _TORCH_MAGIC or not system["little_endian"]:
        raise ValueError("a tensor is not in torch's format")
    return Sealed(torch.from_numpy(np.frombuffer(data, "<f4", count, stream.tell() + 8).copy()))


def _tensor(storage: Sealed, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object) -> Sealed:
    if math.prod(shape) > storage.tensor.numel():
        raise ValueError("a tensor is larger than its data")
    return Sealed(storage.tensor.as_strided(shape, strides, offset))


_RECORDS = (
    "collections.OrderedDict",
    "dnnlib.util.EasyDict",
    "torch.nn.modules.activation.Softplus",
    "torch.nn.modules.container.Sequential",
    "training.superresolution.SuperresolutionHybrid8XDC_afhq",
    "training.triplane.OSGDecoder",
    "training.volumetric_rendering.ray_marcher.MipRayMarcher2",
    "training.volumetric_rendering.ray_sampler.RaySampler",
    "training.volumetric_rendering.renderer.ImportanceRenderer",
)
_STAND_INS: dict[str, object] = {
    **dict.fromkeys(_RECORDS, Record),
    **dict.fromkeys(
        ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"),
        lambda dtype, data: struct.unpack(dtype.format, data)[0],
    ),
    "numpy.dtype": _Dtype,
    "builtins.set": lambda items=(): set(items),
    "torch.FloatStorage": "float32",
    "torch.storage._load_from_bytes": _storage,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch_utils.persistence._reconstruct_persistent_obj": lambda meta: Record(meta["state"]),
}


class _Reader(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.stream = stream

    def read(self) -> Any:
        """The next pickle, after a dry pass that finds lengths and indices that would allocate gigabytes."""
        start = self.stream.tell()
        for count, (opcode, argument, _) in enumerate(pickletools.genops(self.stream)):
            if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > count:
                raise ValueError("an index is out of range")
        self.stream.seek(start)
        return self.load()

    def find_class(self, module: str, name: str) -> object:
        if (full_name := f"{module}.{name}") not in _STAND_INS:
            raise InputError(f"it names {full_name!r}, which is no part of an EG3D model. Nothing in it was run")
        return _STAND_INS[full_name]

    def persistent_load(self, identifier: Any) -> int:
        """A storage's header, of which only the element count matters."""
        _, element_type, _, _, count, _ = identifier
        if element_type != "float32" or count < 0:
            raise ValueError("a tensor is not float32")
        return int(count)


def unpickle(data: bytes) -> Any:
    if not data:
        raise InputError("it is empty. Download it again")
    if data[:256].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise InputError("it is a web page, not a pickle. The download probably failed; fetch it again")
    if not data.startswith(pickle.PROTO):
        raise InputError("it is not a pickle. Give an EG3D .pkl file or a generator folder saved by podia")
    try:
        return _Reader(io.BytesIO(data)).read()
    except InputError:
        raise
    except Exception as error:  # a malformed pickle can raise anything
        raise InputError(f"it is cut off or damaged ({str(error)[:100]}). Download it again") from error
