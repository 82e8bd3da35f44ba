"""The judge of species and pose. It learns from the world's true renders alone, and only evaluation sees it."""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, l1_loss

from podia.errors import InputError
from podia.models.images import resize
from podia.models.mini.photos import KIND_NAMES, even_photos
from podia.models.mini.workshop import Workshop
from podia.models.mini.world import RESOLUTION

DEGREES = 30.0  # a unit of the pose outputs


class Verdict(NamedTuple):
    kinds: Tensor  # [N] indices into KIND_NAMES
    judged_yaw: Tensor  # [N] degrees


class Judge(nn.Sequential):
    def __init__(self) -> None:
        widths = (3, 16, 32, 48, 48)
        stages = [
            layer
            for inputs, outputs in pairwise(widths)
            for layer in (nn.Conv2d(inputs, outputs, 4, 2, 1), nn.GroupNorm(4, outputs), nn.SiLU())
        ]
        super().__init__(
            *stages, nn.Flatten(), nn.Linear(16 * widths[-1], 64), nn.SiLU(), nn.Linear(64, len(KIND_NAMES) + 2)
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        judge = cls()
        try:
            judge.load_state_dict(load_file(path))
        except (OSError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{path} is not a judge of the mini world.") from error
        return judge.requires_grad_(False)

    def verdict(self, images: Tensor) -> Verdict:
        output = self(resize(images.float().cpu().clamp(-1, 1), RESOLUTION))
        return Verdict(output[:, :-2].argmax(1), DEGREES * output[:, -2])


def build_judge(shop: Workshop) -> None:
    photos, judge = shop.photos("even", even_photos, 7200), Judge()

    def loss() -> Tensor:
        rows = photos.draw(32)
        output = judge(_degrade(photos.images(rows)))
        pose = torch.stack([photos.yaw[rows], photos.pitch[rows]], 1) / DEGREES
        return cross_entropy(output[:, :-2], photos.kinds[rows], label_smoothing=0.05) + 2 * l1_loss(
            output[:, -2:], pose
        )

    shop.fit(judge, loss, steps=2500, learning_rate=3e-3)
    save_file(
        {name: tensor.half().contiguous() for name, tensor in judge.state_dict().items()},
        shop.out / "judge.safetensors",
    )


def _degrade(images: Tensor) -> Tensor:
    """Blur, tint and noise, as generated images have."""
    blurred = resize(resize(images, int(torch.randint(20, RESOLUTION + 1, []))), RESOLUTION)
    tint = 1 + 0.08 * torch.randn(len(images), 3, 1, 1)
    return (1 + (blurred - 1) * tint + 0.1 * torch.rand(len(images), 1, 1, 1) * torch.randn_like(images)).clamp(-1, 1)
