"""Heads made of smoothly blended ellipsoids, and their exact images, depths and distances."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from podia.models.cameras import PoseRange, Rig, rays

Triple = tuple[float, float, float]

RIG = Rig()
POSES = PoseRange(yaw=35, pitch=10)
RESOLUTION = 64
UNIT = 0.3  # world size of one modelling unit; a head spans -1 to 1 and just fits the frame
WALL = -0.45  # its z, which is behind any generator's box
BLEND = 0.035  # how far neighbouring blobs melt into each other, in units
LIGHT = normalize(
    torch.tensor([0.0, 0.6, 0.8]), dim=0
)  # on the midline, so a mirrored image is as true as its original


@dataclass(frozen=True)
class Blob:
    """An ellipsoid. One that is off the midline also appears mirrored."""

    centre: Triple
    radii: Triple
    colour: Triple
    pitch: float = 0.0
    roll: float = 0.0
    yaw: float = 0.0

    def both_sides(self) -> list[Self]:
        x, y, z = self.centre
        return [self, replace(self, centre=(-x, y, z), roll=-self.roll, yaw=-self.yaw)] if x else [self]


class View(NamedTuple):
    image: Tensor  # [3, R, R] in [-1, 1], on white
    depth: Tensor  # [1, R, R] distance along the ray; 0 where nothing is hit
    coverage: Tensor  # [1, R, R] the share of each pixel that the head covers


def wall_nearness(cameras: Tensor) -> Tensor:
    """Inverse depth [N, 1, R, R] of the white wall behind every head. It slopes as the camera turns."""
    origins, directions = rays(cameras, RESOLUTION)
    return (directions[..., 2] / (WALL - origins[..., 2])).view(-1, 1, RESOLUTION, RESOLUTION)


class _Ellipsoids:
    """P blobs as quadratic forms, so that all of them are evaluated by one matrix product."""

    def __init__(self, blobs: Sequence[Blob], stretch: Triple) -> None:
        blobs = [side for blob in blobs for side in blob.both_sides()]
        turn = Rotation.from_euler("xzy", [(b.pitch, b.roll, b.yaw) for b in blobs], degrees=True).as_matrix()
        radii = np.array([b.radii for b in blobs])[:, :, None]
        to_sphere = turn.transpose(0, 2, 1) / radii
        offset = -to_sphere @ np.array([b.centre for b in blobs])[:, :, None]
        affine = np.concatenate([to_sphere / stretch, offset], 2)  # [P, 3, 4]
        self.level, self.slope = (
            torch.tensor(np.einsum("pki,pkj->pij", m, m), dtype=torch.float32).flatten(1)
            for m in (affine, affine / radii)
        )
        self.colours = torch.tensor([b.colour for b in blobs], dtype=torch.float32)

    def distances(self, points: Tensor) -> Tensor:
        """First-order signed distances [P, M] from points [3, M]."""
        homogeneous = torch.cat([points, torch.ones_like(points[:1])])
        products = (homogeneous[:, None] * homogeneous).flatten(0, 1)
        level = (self.level @ products).clamp_min(1e-4).sqrt()
        return level * (level - 1) * (self.slope @ products).clamp_min(1e-4).rsqrt()


class Head:
    """`solids` make the shape; `marks` only paint its surface, each over those before it."""

    def __init__(self, solids: Sequence[Blob], marks: Sequence[Blob], stretch: Triple) -> None:
        self._solids, self._marks = _Ellipsoids(solids, stretch), _Ellipsoids(marks, stretch)

    def distance(self, points: Tensor) -> Tensor:
        """Signed distances [M] from world points [M, 3], negative inside."""
        return self._field(points.T / UNIT) * UNIT

    def render(self, camera: Tensor, resolution: int = RESOLUTION) -> View:
        """The view from a camera [25], with four rays to a pixel."""
        size = 2 * resolution
        origins, directions = rays(camera[None], size)
        origin, direction = origins[0].T / UNIT, directions[0].T
        hit, t = self._trace(origin, direction)
        samples = torch.zeros(5, size * size)
        samples[:3] = 1
        samples[:, hit] = torch.cat(
            [self._shade(origin + t * direction[:, hit]), t[None] * UNIT, torch.ones(1, len(t))]
        )
        colour, depth, coverage = avg_pool2d(samples.view(5, size, size), 2).split([3, 1, 1])
        return View(colour * 2 - 1, depth / coverage.clamp_min(0.25), coverage)

    def _field(self, points: Tensor) -> Tensor:
        return -BLEND * (self._solids.distances(points) / -BLEND).clamp_min(-60).exp().sum(0).log()

    def _trace(self, origin: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
        """Sphere tracing: the indices [H] of the rays that hit, and their distances [H]."""
        middle = float(origin.norm())
        t = torch.full([direction.shape[1]], middle - 1.3)
        active = torch.arange(len(t))
        for _ in range(28):
            gap = self._field(origin + t[active] * direction[:, active])
            t[active] += gap
            active = active[(gap.abs() > 2e-3) & (t[active] < middle + 1.2)]
        hit = (t < middle + 1.2).nonzero()[:, 0]
        return hit, t[hit]

    def _shade(self, points: Tensor) -> Tensor:
        """Colours [3, H] of surface points [3, H]: diffuse light, darkened in creases."""
        centre = self._field(points)
        normal = torch.stack([self._field(points + step[:, None]) - centre for step in 5e-3 * torch.eye(3)])
        normal /= normal.square().sum(0).sqrt().clamp_min(1e-9)
        colour = self._solids.colours.T @ (self._solids.distances(points) / -0.015).softmax(0)
        for paint, cover in zip(self._marks.colours, (self._marks.distances(points) / -0.006).sigmoid(), strict=True):
            colour = colour.lerp(paint[:, None], cover)
        openness = (self._field(points + 0.15 * normal) / 0.15).clamp(0, 1)
        return (colour * (0.56 + 0.52 * (LIGHT @ normal * 0.8 + 0.2).clamp_min(0)) * (0.6 + 0.4 * openness)).clamp(0, 1)
