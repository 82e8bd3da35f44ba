"""Surfaces from a density field, in world units: centred, y up, facing +z."""

from collections.abc import Callable
from typing import Annotated

import fast_simplification
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad
from trimesh import Trimesh

from podia.config import Config
from podia.errors import InputError
from podia.models.devices import points_per_call
from podia.models.marching import marching_cubes
from podia.models.views import Subject
from podia.models.volume import SURFACE_DENSITY

SMALLEST_PIECE = 0.02  # of the largest piece's vertices
WALL_BORDER = 30 / 256  # of the box, where a generator with no plain background builds walls
WALL_COVER = 0.7  # of a slice, which no head fills
TAUBIN = (0.5, -0.53)  # a step inward and a larger one back, so that smoothing does not shrink


class MeshConfig(Config):
    resolution: Annotated[int, Field(ge=8, le=1024)] | None = None
    """Grid points along the box's side. By default the image's size, and at least 128."""
    level: float = SURFACE_DENSITY
    """The raw density at the surface."""
    smoothing: Annotated[int, Field(ge=0, le=1000)] = 10
    faces: Annotated[int, Field(ge=100)] | None = None
    """The most faces. By default 200,000, or 30,000 with a texture."""
    texture: bool = False
    texture_size: Annotated[int, Field(ge=64, le=4096)] = 1024


class NoSurfaceError(InputError):
    """The density never crosses the level."""


@torch.no_grad()
def density_volume(subject: Subject, config: MeshConfig) -> tuple[Tensor, float]:
    """Raw densities [x, y, z] over the whole box, and the distance between them."""
    axis = _axis(subject, config)
    return density_grid(subject.field.density, axis, axis, axis), float(axis[1] - axis[0])


@torch.no_grad()
def bare_mesh(subject: Subject, config: MeshConfig, specks: bool = False) -> Trimesh:
    """The whole surface of one identity, without colour."""
    axis = _axis(subject, config)
    border = 0 if subject.generator.config.volume.white_background else int(WALL_BORDER * len(axis))
    across, along = axis[border : len(axis) - border], axis[border:]  # the front stays, for muzzles and trunks
    return extract_surface(subject.field.density, (across, across, along), config, specks)


def _axis(subject: Subject, config: MeshConfig) -> Tensor:
    optics = subject.generator.config
    count = config.resolution or max(128, optics.resolution)
    return torch.linspace(-optics.volume.box / 2, optics.volume.box / 2, count, device=subject.ws.device)


def extract_surface(
    density: Callable[[Tensor], Tensor], axes: tuple[Tensor, ...], config: MeshConfig, specks: bool = False
) -> Trimesh:
    """The closed, smoothed surface of a density, [1, M, 3] to [1, M], without its back wall."""
    grid, level = density_grid(density, *axes), config.level
    low, high = float(grid.amin()), float(grid.amax())
    if not low < level < high:
        raise NoSurfaceError(f"There is no surface at level {level:g}: the density runs from {low:.3g} to {high:.3g}.")
    behind = _wall_end(grid, axes[2], level)
    grid = pad(grid[:, :, behind:], (1,) * 6, value=low)  # closes what the box cuts through
    cells, faces = marching_cubes(grid, level)
    if not specks:
        cells, faces = _without_specks(cells, faces)
    corner = torch.stack([axes[0][0], axes[1][0], axes[2][behind]])
    vertices = corner + (_smoothed(cells, faces, config.smoothing) - 1) * (axes[0][1] - axes[0][0])
    return Trimesh(vertices.cpu().numpy(), faces.cpu().numpy(), process=False)


def without_specks(mesh: Trimesh) -> Trimesh:
    vertices, faces = _without_specks(torch.tensor(mesh.vertices), torch.tensor(mesh.faces))
    return Trimesh(vertices.numpy(), faces.numpy(), process=False)


def within_budget(mesh: Trimesh, config: MeshConfig) -> Trimesh:
    budget = config.faces or (30_000 if config.texture else 200_000)
    if len(mesh.faces) <= budget:
        return mesh
    # The library's thresholds are absolute, and suit shapes that are tens of units across.
    vertices, faces = fast_simplification.simplify(100 * mesh.vertices, mesh.faces, target_count=budget)
    return Trimesh(vertices / 100, faces, process=False)


def density_grid(density: Callable[[Tensor], Tensor], xs: Tensor, ys: Tensor, zs: Tensor) -> Tensor:
    grid, lines = xs.new_empty(len(xs), len(ys), len(zs)), max(1, points_per_call(xs.device) // len(zs))
    slab = max(1, lines // len(ys))
    for layers, x in zip(grid.split(slab), xs.split(slab), strict=True):
        for values, y in zip(layers.split(lines, 1), ys.split(lines), strict=True):
            values.copy_(density(torch.cartesian_prod(x, y, zs)[None]).view_as(values))
    return grid


def _wall_end(grid: Tensor, zs: Tensor, level: float) -> int:
    """The first slice in front of any wall behind the centre, if there is anything in front of it."""
    cover = (grid[::2, ::2] > level).float().mean((0, 1))
    walls = ((cover > WALL_COVER) & (zs < 0)).nonzero()
    end = int(walls[-1]) + 1 + len(zs) // 32 if len(walls) else 0  # with room for its bumps
    return end if cover[end:].any() else 0


def _smoothed(vertices: Tensor, faces: Tensor, rounds: int) -> Tensor:
    """Taubin's filter. Here rather than in trimesh, so that it stays on the GPU."""
    here, there = faces.flatten(), faces.roll(1, 1).flatten()
    neighbours = here.bincount()[:, None]
    for step in TAUBIN * rounds:
        vertices = vertices.lerp(torch.zeros_like(vertices).index_add_(0, here, vertices[there]) / neighbours, step)
    return vertices


def _without_specks(vertices: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    pieces = piece_labels(faces, len(vertices))
    sizes = pieces.bincount()
    kept = (sizes >= SMALLEST_PIECE * sizes.max())[pieces]
    return vertices[kept], (kept.cumsum(0) - 1)[faces[kept[faces[:, 0]]]]


def piece_labels(faces: Tensor, count: int) -> Tensor:
    """For each vertex, the lowest that it is joined to. Here rather than in SciPy, so that it stays on the GPU."""
    roots = torch.arange(count, device=faces.device)
    while len(faces):
        roots.scatter_reduce_(0, faces.flatten(), faces.amin(1).repeat_interleave(3), "amin")
        while not torch.equal(roots, higher := roots[roots]):
            roots = higher
        faces = roots[faces]
        faces = faces[faces.amin(1) != faces.amax(1)]
    return roots
