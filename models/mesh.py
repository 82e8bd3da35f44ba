"""Coloured surfaces from a density field, in world units: centred, y up, facing +z."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize
from trimesh import Trimesh

from podia.config import Config
from podia.errors import InputError
from podia.models.devices import points_per_call
from podia.models.eg3d.generator import TriPlaneField
from podia.models.marching import marching_cubes
from podia.models.volume import SURFACE_DENSITY, RadianceField, composite

MeshFormat = Literal["glb", "ply", "obj", "stl"]

SMALLEST_PIECE = 0.02  # of the largest piece's vertices
WALL_BORDER = 30 / 256  # of the box at each face, where a generator with no plain background builds a wall


class MeshConfig(Config):
    resolution: Annotated[int, Field(ge=8, le=1024)] | None = None
    """Grid points along the box's side. By default twice the planes' resolution, and at least 128."""
    level: float = SURFACE_DENSITY
    """The raw density at the surface."""


class NoSurfaceError(InputError):
    """The density never crosses the level."""


@torch.no_grad()
def generator_mesh(field: TriPlaneField, config: MeshConfig) -> Trimesh:
    """The surface of one identity."""
    volume, device = field.config.volume, field.weights.hidden.device
    resolution = config.resolution or max(128, 4 << len(field.config.widths))
    border = 0 if volume.white_background else int(WALL_BORDER * resolution)
    axis = torch.linspace(-volume.box / 2, volume.box / 2, resolution, device=device)[border : resolution - border]
    mesh = extract_surface(field.density, axis, config.level)
    mesh.visual.vertex_colors = _surface_colours(field, mesh, 0.04 * volume.box, device)  # type: ignore[union-attr]
    return mesh


def extract_surface(density: Callable[[Tensor], Tensor], axis: Tensor, level: float) -> Trimesh:
    """The closed surface of a density, [1, M, 3] to [1, M], on the cubic grid that `axis` spans, without specks."""
    cells, faces = _without_specks(*marching_cubes(_closed_grid(density, axis, level), level))
    vertices = axis[0] + (cells - 1) * (axis[1] - axis[0])
    a, b, c = vertices[faces].unbind(1)
    areas = torch.linalg.cross(b - a, c - a).repeat_interleave(3, 0)
    normals = normalize(torch.zeros_like(vertices).index_add_(0, faces.flatten(), areas), eps=1e-30)
    return Trimesh(vertices.cpu().numpy(), faces.cpu().numpy(), vertex_normals=normals.cpu().numpy(), process=False)


def _closed_grid(density: Callable[[Tensor], Tensor], axis: Tensor, level: float) -> Tensor:
    """Densities inside an empty border, which closes what the box cuts through."""
    size = len(axis)
    grid = axis.new_empty([size + 2] * 3)
    inner, lines = grid[1:-1, 1:-1, 1:-1], max(1, points_per_call(axis.device) // size)
    slab = max(1, lines // size)
    for layers, xs in zip(inner.split(slab), axis.split(slab), strict=True):
        for values, ys in zip(layers.split(lines, 1), axis.split(lines), strict=True):
            values.copy_(density(torch.cartesian_prod(xs, ys, axis)[None]).view_as(values))
    low, high = float(inner.amin()), float(inner.amax())
    if not low < level < high:
        raise NoSurfaceError(f"There is no surface at level {level:g}: the density runs from {low:.3g} to {high:.3g}.")
    grid[[0, -1]] = grid[:, [0, -1]] = grid[:, :, [0, -1]] = low
    return grid


def _without_specks(vertices: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    pieces = _pieces(faces, len(vertices))
    sizes = pieces.bincount()
    kept = (sizes >= SMALLEST_PIECE * sizes.max())[pieces]
    return vertices[kept], (kept.cumsum(0) - 1)[faces[kept[faces[:, 0]]]]


def _pieces(faces: Tensor, count: int) -> Tensor:
    """For each vertex, the lowest that it is joined to. Here rather than in SciPy, so that it stays on the GPU."""
    roots = torch.arange(count, device=faces.device)
    while len(faces):
        roots.scatter_reduce_(0, faces.flatten(), faces.amin(1).repeat_interleave(3), "amin")
        while not torch.equal(roots, higher := roots[roots]):
            roots = higher
        faces = roots[faces]
        faces = faces[faces.amin(1) != faces.amax(1)]
    return roots


def _surface_colours(field: RadianceField, mesh: Trimesh, reach: float, device: torch.device) -> np.ndarray:
    """sRGB bytes [V, 3]: what a short ray sees as it enters the surface at each vertex."""
    depths = torch.linspace(-reach / 4, reach, 8, device=device)
    vertices, normals = (torch.tensor(x, device=device).float() for x in (mesh.vertices, mesh.vertex_normals))
    colours = []
    for part in torch.stack([vertices, normals], 1).split(points_per_call(device) // len(depths)):
        points = part[:, :1] - depths[:, None] * part[:, 1:]
        density, colour = field(points.view(1, -1, 3))
        shape = (len(part), len(depths))
        seen = composite(depths.expand(1, *shape), density.unflatten(1, shape), [colour[:, :3].unflatten(2, shape)])
        colours.append((seen.colour[0] / seen.opacity.clamp_min(1e-6)).T)
    return (255 * torch.cat(colours)).round().clamp(0, 255).byte().cpu().numpy()


def save_mesh(mesh: Trimesh, path: Path) -> None:
    """The format follows the suffix. glTF wants linear colours; the others keep sRGB."""
    if path.suffix != ".glb":
        mesh.export(path)
        return
    srgb = np.arange(256) / 255
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    colours = (255 * linear).round().astype(np.uint8)[mesh.visual.vertex_colors[:, :3]]  # type: ignore[union-attr]
    Trimesh(mesh.vertices, mesh.faces, vertex_normals=mesh.vertex_normals, vertex_colors=colours, process=False).export(
        path
    )
