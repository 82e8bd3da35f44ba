"""Triangles onto a grid of pixels, on any device: for what a camera sees of a mesh, and for texels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from podia.models.cameras import project

FACES_PER_CALL = 2**16
DEPTH_MAP_SIZE = 384


def fragments(triangles: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Pixels [P] whose centres lie in triangles [F, 3, 2] of the unit square, their faces [P] and weights [P, 3]."""
    for start in range(0, len(triangles), FACES_PER_CALL):
        corners = triangles[start : start + FACES_PER_CALL] * size - 0.5
        low = corners.amin(1).ceil().clamp(0, size).long()
        span = (corners.amax(1).floor().clamp(-1, size - 1).long() - low + 1).clamp_min(0)
        counts = span.prod(1)
        face = torch.repeat_interleave(counts)
        place = torch.arange(len(face), device=face.device) - (counts.cumsum(0) - counts)[face]
        pixel = low[face] + torch.stack([place % span[face, 0], place // span[face, 0]], 1)
        x, y = (corners[face] - pixel[:, None]).unbind(-1)
        areas = x.roll(-1, 1) * y.roll(1, 1) - x.roll(1, 1) * y.roll(-1, 1)  # opposite each corner
        weights = areas / areas.sum(1, keepdim=True)
        inside = (weights >= -1e-5).all(1)
        yield (pixel[:, 1] * size + pixel[:, 0])[inside], start + face[inside], weights[inside]


def visible(points: Tensor, vertices: Tensor, faces: Tensor, camera: Tensor) -> Tensor:
    """Whether a camera [25] sees each of the points [M, 3] of a mesh's surface."""
    (corners, distances), size = (x[0] for x in project(vertices[None], camera[None])), DEPTH_MAP_SIZE
    nearest = points.new_full([size * size], torch.inf)
    for pixel, face, weights in fragments(corners[faces], size):
        nearest.scatter_reduce_(0, pixel, (distances[faces[face]] * weights).sum(1), "amin")
    place, distance = (x[0] for x in project(points[None], camera[None]))
    column, row = (place * size).long().clamp(0, size - 1).unbind(1)
    slack = 4 * distance / (camera[16] * size)  # a few pixels' width, for surfaces that slope
    return ((place >= 0) & (place < 1)).all(1) & (distance <= nearest[row * size + column] + slack)
