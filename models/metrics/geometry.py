"""Measures of a generator's shape that need no truth."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from podia.models.cameras import project, rays
from podia.models.images import resize
from podia.models.radiance import Rendering

SOLID = 0.5
OCCLUSION = 0.02  # of the camera's distance


def surface_points(rendering: Rendering, cameras: Tensor) -> Tensor:
    """Where each ray stops: [N, r * r, 3]."""
    origins, directions = rays(cameras, rendering.depth.shape[-1])
    return origins + rendering.depth.flatten(1)[..., None] * directions


def flatness(rendering: Rendering, cameras: Tensor) -> Tensor:
    """[N]: 1 less the surface's thickness over its width, so 1 for a sheet at any slant and about 0.55 for a ball.

    Only the middle of the frame counts, so that a wall behind a flat face does not pass for depth.
    """
    axis = torch.linspace(-1, 1, rendering.depth.shape[-1], device=cameras.device)
    counted = ((rendering.opacity[:, 0] > SOLID) & (axis.square() + axis[:, None].square() < 0.5)).flatten(1)
    results = []
    for points, kept in zip(surface_points(rendering, cameras), counted, strict=True):
        spreads = torch.linalg.eigvalsh(points[kept].T.cov()) if kept.sum() > 3 else points.new_tensor([0, 1, 1])
        results.append(1 - (spreads[0].clamp_min(0) / spreads[1:].mean()).sqrt())
    return torch.stack(results)


def view_error(first: Rendering, cameras: Tensor, second: Rendering, other_cameras: Tensor) -> Tensor:
    """[N]: the mean difference in colour, from 0 to 1, between two views of the surface that both see."""
    size = first.depth.shape[-1]
    place, distance = project(surface_points(first, cameras), other_cameras)

    def there(maps: Tensor) -> Tensor:
        return grid_sample(maps, 2 * place.unflatten(1, (size, size)) - 1, align_corners=False)

    hidden = distance.view_as(first.depth) > there(second.depth) * (1 + OCCLUSION)
    shared = (first.opacity > SOLID) & (there(second.opacity) > SOLID) & ~hidden
    one, other = (resize(view.image.float().clamp(-1, 1), size) for view in (first, second))
    gap = (one - there(other)).abs().mean(1, keepdim=True) / 2
    return ((gap * shared).sum((1, 2, 3)) / shared.sum((1, 2, 3))).nan_to_num(1)
