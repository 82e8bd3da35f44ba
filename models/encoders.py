"""Frozen image networks behind one differentiable interface: CLIP, DINOv2, and any of timm's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.functional import interpolate, normalize
from transformers import AutoModel, CLIPModel, CLIPTokenizer

from podia.errors import InputError
from podia.models.devices import mixed_precision, place, upload
from podia.models.pretrained import load_pretrained, read_config, require_weights

ENCODER_PARTS = {"": True}  # its files lie at the top of its folder
PERCEPTUAL_LAYERS = 5

EncoderSize = Annotated[int, Field(ge=32, le=1024)] | None  # pixels; None is the size that it was trained at


class Encoder(ABC):
    def __init__(self, size: int, mean: Sequence[float], deviation: Sequence[float], device: torch.device) -> None:
        self.size, self.device = size, device
        self.mean, self.deviation = (torch.tensor(x, device=device).view(3, 1, 1) for x in (mean, deviation))

    @abstractmethod
    def _run(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]: ...

    def __call__(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A vector [N, D], and maps [N, C, h, w] from shallow to deep, of whole images [N, 3, R, R]."""
        images = upload(images, self.device).float()
        if images.shape[-1] != self.size:
            images = interpolate(images, (self.size, self.size), mode="bicubic", antialias=True)
        with mixed_precision(self.device):
            vector, maps = self._run(((images + 1) / 2 - self.mean) / self.deviation)
        return vector.float(), maps

    def embed(self, images: Tensor) -> Tensor:
        """Unit vectors [N, D]."""
        return normalize(self(images)[0])

    def distance(self, images: Tensor, others: Tensor) -> Tensor:
        """LPIPS [N] with equal weights in place of the learnt ones, so that any network will do."""
        return map_distance(self.unit_maps(images), self.unit_maps(others))

    def unit_maps(self, images: Tensor) -> list[Tensor]:
        """About five of the maps, evenly spread, with a unit vector at each place."""
        maps = self(images)[1]
        return [normalize(x.float(), eps=1e-6) for x in maps[:: max(1, len(maps) // PERCEPTUAL_LAYERS)]]


def map_distance(maps: Sequence[Tensor], others: Sequence[Tensor]) -> Tensor:
    """[N], between two results of `unit_maps`."""
    gaps = [(a - b).square().sum(1).mean((1, 2)) for a, b in zip(maps, others, strict=True)]
    return torch.stack(gaps).mean(0)


class Timm(Encoder):
    def __init__(self, folder: Path, device: torch.device) -> None:
        import timm  # takes seconds

        config = read_config(folder)
        card = config["pretrained_cfg"] | {"file": str(folder / "model.safetensors")}
        super().__init__(card["input_size"][-1], card["mean"], card["std"], device)
        try:
            network = timm.create_model(config["architecture"], True, card, features_only=True)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise InputError(f"Cannot load the model in {folder}: {str(error).splitlines()[0]}") from error
        self.network = place(network, device).eval().requires_grad_(False)

    def _run(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        maps = self.network(pixels)
        return maps[-1].mean((2, 3)), maps


class VisionTransformer(Encoder):
    def __init__(self, folder: Path, device: torch.device, model_class: Any = AutoModel) -> None:
        card = read_config(folder, "preprocessor_config.json")
        crop = card["crop_size"]
        super().__init__(
            crop if isinstance(crop, int) else crop["height"], card["image_mean"], card["image_std"], device
        )
        self.network = load_pretrained(model_class, folder, device)
        self.tower = getattr(self.network, "vision_model", self.network)

    def _run(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        output, side = self.tower(pixels, output_hidden_states=True), self.size // self.tower.config.patch_size
        return output.pooler_output, [x[:, -side * side :].mT.unflatten(2, (side, side)) for x in output.hidden_states]


class Clip(VisionTransformer):
    def __init__(self, folder: Path, device: torch.device) -> None:
        super().__init__(folder, device, CLIPModel)
        self.tokenizer = CLIPTokenizer.from_pretrained(folder, local_files_only=True)

    def _run(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        pooled, maps = super()._run(pixels)
        return self.network.visual_projection(pooled), maps

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Without the marks for start and end."""
        return list(self.tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids)

    def embed_tokens(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Unit vectors [N, D]. What the text tower has no room for is left off."""
        length = min(self.network.config.text_config.max_position_embeddings, 2 + max(map(len, rows)))
        start, end = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        ids = torch.tensor([[start, *row[: length - 2], *[end] * length][:length] for row in rows])
        pooled = self.network.text_model(upload(ids, self.device)).pooler_output
        return normalize(self.network.text_projection(pooled))

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return self.embed_tokens(self.tokenize(texts))


def encoder_class(folder: Path) -> type[Timm] | type[VisionTransformer]:
    """Checks what can be checked without loading the weights."""
    config = read_config(folder)
    require_weights(folder)
    if "pretrained_cfg" in config:
        return Timm
    if (kind := config.get("model_type")) not in ("clip", "dinov2"):
        raise InputError(f"{folder} holds a {kind!r} model. Only CLIP, DINOv2 and timm's models can be used.")
    read_config(folder, "preprocessor_config.json")
    return Clip if kind == "clip" else VisionTransformer


def load_encoder(folder: Path, device: torch.device, size: int | None = None) -> Encoder:
    """`size` replaces the one that it was trained at. A CLIP has only that one."""
    encoder = encoder_class(folder)(folder, device)
    if size and not isinstance(encoder, Clip):
        encoder.size = size
    return encoder
