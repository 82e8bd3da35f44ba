"""ADA's geometric and colour augmentations. Parameters stay on the CPU, so sizing the padding never waits for a GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from podia.models.devices import upload

# fmt: off
_SYMLET6 = torch.tensor([
    0.015404109327, 0.003490712084, -0.117990111148, -0.048311742586, 0.491055941927, 0.787641141030,
    0.337929421728, -0.072637522786, -0.021060292512, 0.044724901771, 0.001767711864, -0.007800708325,
])
# fmt: on
_LOW_PASS = _SYMLET6 / _SYMLET6.sum()
_REACH = len(_LOW_PASS) // 2


@dataclass
class Augmentation:
    """One draw for each of N images. Shifts are [N, 2] in pixels, angles are radians, and the rest is [N]."""

    xflip: Tensor
    rot90: Tensor
    xint: Tensor
    scale: Tensor
    rot_pre: Tensor
    aniso: Tensor
    rot_post: Tensor
    xfrac: Tensor
    brightness: Tensor
    contrast: Tensor
    lumaflip: Tensor
    hue: Tensor
    saturation: Tensor

    @classmethod
    def draw(cls, batch: int, size: int, p: float) -> Self:
        """Each transform applies to each image with probability `p`."""

        def sometimes(values: Tensor, chance: float = p) -> Tensor:
            return (values.t() * (torch.rand(batch) < chance)).t()

        def uniform(*shape: int) -> Tensor:
            return 2 * torch.rand(batch, *shape) - 1

        either_rotation = 1 - math.sqrt(max(0, 1 - p))
        return cls(
            xflip=sometimes(torch.randint(2, [batch]).float()),
            rot90=sometimes(torch.randint(4, [batch]).float()),
            xint=sometimes((0.125 * size * uniform(2)).round()),
            scale=sometimes(0.2 * torch.randn(batch)).exp2(),
            rot_pre=sometimes(math.pi * uniform(), either_rotation),
            aniso=sometimes(0.2 * torch.randn(batch)).exp2(),
            rot_post=sometimes(math.pi * uniform(), either_rotation),
            xfrac=sometimes(0.125 * size * torch.randn(batch, 2)),
            brightness=sometimes(0.2 * torch.randn(batch)),
            contrast=sometimes(0.5 * torch.randn(batch)).exp2(),
            lumaflip=sometimes(torch.randint(2, [batch]).float()),
            hue=sometimes(math.pi * uniform()),
            saturation=sometimes(torch.randn(batch)).exp2(),
        )

    def of(self, part: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(**{name: part(values) for name, values in vars(self).items()})

    def __call__(self, images: Tensor) -> Tensor:
        """Augments square images [N, 3K, R, R], every RGB triple alike."""
        with torch.autocast(images.device.type, enabled=False):
            triples = _warp(images, self._geometry()).unflatten(1, (-1, 3)).flatten(3)
            brightened = triples + upload(self.brightness, images.device).view(-1, 1, 1, 1)
            return (upload(self._colour(), images.device)[:, None] @ brightened).view(images.shape)

    def _geometry(self) -> Tensor:
        """The map [N, 2, 3] from an output pixel to where it reads, in centred pixels."""
        steps = [
            _affine(xx=1 - 2 * self.xflip),
            _rotation(self.rot90 * math.pi / 2),
            _affine(x=-self.xint[:, 0], y=-self.xint[:, 1]),
            _affine(xx=1 / self.scale, yy=1 / self.scale),
            _rotation(self.rot_pre),
            _affine(xx=1 / self.aniso, yy=self.aniso),
            _rotation(self.rot_post),
            _affine(x=-self.xfrac[:, 0], y=-self.xfrac[:, 1]),
        ]
        return reduce(torch.matmul, steps)[:, :2]

    def _colour(self) -> Tensor:
        """[N, 3, 3]. The flip acts on luma alone, and hue and saturation on chroma alone, so they add."""
        contrast, flip, hue, saturation = (
            x[:, None, None] for x in (self.contrast, self.lumaflip, self.hue, self.saturation)
        )
        luma = torch.full((3, 3), 1 / 3)
        quarter_turn = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
        return contrast * (
            (1 - 2 * flip) * luma + saturation * (hue.cos() * (torch.eye(3) - luma) + hue.sin() * quarter_turn)
        )


def _affine(**entries: Tensor) -> Tensor:
    """Matrices [N, 3, 3] that are the identity but for the named entries."""
    matrices = torch.eye(3).flatten().repeat(len(next(iter(entries.values()))), 1)
    for name, values in entries.items():
        matrices[:, ("xx", "xy", "x", "yx", "yy", "y").index(name)] = values
    return matrices.view(-1, 3, 3)


def _rotation(angle: Tensor) -> Tensor:
    return _affine(xx=angle.cos(), xy=-angle.sin(), yx=angle.sin(), yy=angle.cos())


def _warp(images: Tensor, geometry: Tensor) -> Tensor:
    """Pads by reflection, doubles, resamples and halves. Each filter is a product with a banded matrix."""
    size, half = images.shape[-1], (images.shape[-1] - 1) / 2
    corners = geometry @ torch.tensor([[-half, -half, half, half], [-half, half, -half, half], [1, 1, 1, 1]])
    reach = torch.stack([-corners.amin((0, 2)), corners.amax((0, 2))])
    # Each is (x, y). Rounding up changes no pixel, and keeps the matrices aligned and their shapes few.
    before, after = (16 * ((reach - half + _REACH + 1).clamp_min(1) / 16).ceil() - 1).clamp_max(size - 1)

    doubler, halver = _filters(size, images.device)
    across, down = (
        doubler[2 * (size - 1 - int(a)) : 2 * (2 * size - 1 + int(b))] for a, b in zip(before, after, strict=True)
    )
    doubled = down @ images @ across.T

    canvas, extent = halver.shape[1], (size + before + after)[:, None]
    linear, shift = geometry.split([2, 1], 2)
    shift = 2 * shift + (before - after)[:, None] + (linear.sum(2, keepdim=True) - 1) / 2
    per_x, per_y, centre = upload(torch.cat([linear / 2, shift], 2) / extent, images.device)[:, None].unbind(-1)
    steps = torch.arange(1 - canvas, canvas, 2, device=images.device)[:, None]
    grid = (steps * per_x + centre)[:, None] + (steps * per_y)[:, :, None]  # affine_grid's product is too rough in TF32
    return halver @ grid_sample(doubled, grid, align_corners=False) @ halver.T


@lru_cache(maxsize=4)
def _filters(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """[2 (3 size - 2), size], which reflects as far as it can and doubles, and [size, 2 (size + 6)], which halves."""

    def band(offsets: Tensor) -> Tensor:
        return _LOW_PASS[offsets.clamp(0, len(_LOW_PASS) - 1)] * ((offsets >= 0) & (offsets < len(_LOW_PASS)))

    positions = torch.arange(3 * size - 2)
    reflected = torch.eye(size)[size - 1 - ((positions - size + 1).abs() - size + 1).abs()]
    doubler = 2 * band(torch.arange(2 * len(positions))[:, None] - 2 * positions + _REACH - 1) @ reflected
    halver = band(torch.arange(2 * (size + _REACH)) - 2 * torch.arange(size)[:, None] - 1)
    return doubler.to(device), halver.to(device)
