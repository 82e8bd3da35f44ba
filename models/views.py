"""Pictures of a generator, for people to look at."""

from collections.abc import Iterator, Sequence
from typing import Self

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from podia.models.cameras import rays
from podia.models.devices import mixed_precision, points_per_call
from podia.models.images import to_pictures
from podia.models.radiance import Field, Generator3D, Rendering
from podia.models.volume import SURFACE_DENSITY

TRUNCATION = 0.7
MARCHING_STEPS = 64


@torch.no_grad()
def render_seeds(
    generator: Generator3D,
    seeds: Sequence[int],
    cameras: Tensor,
    truncation: float = TRUNCATION,
    condition: Tensor | None = None,
) -> Tensor:
    """Images [N, 3, R, R]: each seed from its own camera [N, 25]."""
    with mixed_precision(generator.device):
        images: Tensor = generator(generator.styles(generator.latents(seeds), condition, truncation), cameras).image
    return images


class Subject:
    """One identity, whose planes are computed once for any number of views."""

    @torch.no_grad()
    def __init__(self, generator: Generator3D, ws: Tensor) -> None:
        self.generator, self.ws, self.field = generator, ws, generator.field(ws)

    @classmethod
    @torch.no_grad()
    def of_seed(cls, generator: Generator3D, seed: int, truncation: float = TRUNCATION) -> Self:
        return cls(generator, generator.styles(generator.latents([seed]), truncation=truncation))

    @torch.no_grad()
    def view(self, camera: Tensor) -> Rendering:
        return self.generator.view(self.field, self.ws, camera)

    def pictures(self, cameras: Tensor) -> Iterator[Image.Image]:
        for camera in cameras.split(1):
            yield from to_pictures(self.view(camera).image)

    @torch.no_grad()
    def shapes(self, cameras: Tensor, size: int = 128) -> Iterator[Image.Image]:
        """The bare geometry, in clay."""
        rays_per_call, box = points_per_call(self.ws.device) // MARCHING_STEPS, self.generator.config.volume.box
        for camera in cameras.to(self.ws.device).split(1):
            origin, directions = rays(camera, size)
            shades = [_clay(self.field, origin, part, box) for part in directions.split(rays_per_call, 1)]
            yield from to_pictures(torch.cat(shades, 2).view(1, 3, size, size))


def _clay(field: Field, origin: Tensor, directions: Tensor, box: float) -> Tensor:
    """Colours [1, 3, R] in [-1, 1] of rays [1, R, 3]: the surface that a mesh would have, lit from above the camera."""
    hit, surface = _first_crossing(field, origin, directions, box)
    steps = box / 100 * torch.eye(3, device=origin.device)
    slopes = torch.stack([field.density(surface - step) - field.density(surface + step) for step in steps], -1)
    light = normalize(normalize(origin, dim=-1) + origin.new_tensor([0.3, 0.6, 0.0]), dim=-1)
    shade = 0.25 + 0.7 * (normalize(slopes, dim=-1) * light).sum(-1).clamp_min(0)
    return 2 * (shade[:, None] * origin.new_tensor([[0.9], [0.92], [0.98]])).where(hit[:, None], 1.0) - 1


def _first_crossing(field: Field, origin: Tensor, directions: Tensor, box: float) -> tuple[Tensor, Tensor]:
    """Whether [1, R] and where [1, R, 3] each ray first reaches the surface's density."""
    depths = origin.norm() + box * torch.linspace(-0.5, 0.5, MARCHING_STEPS, device=origin.device)
    points = origin[:, :, None] + depths[:, None] * directions[:, :, None]
    excess = field.density(points.flatten(1, 2)).view(points.shape[:3]) - SURFACE_DENSITY
    hit, inside = (excess[..., 1:] > 0).max(-1, keepdim=True)
    before, after = excess.gather(-1, inside), excess.gather(-1, inside + 1)
    depth = depths[inside].lerp(depths[inside + 1], (before / (before - after)).nan_to_num().clamp(0, 1))
    return hit[..., 0], origin + depth * directions
