"""Coloured surfaces from a density field, in world units: centred, y up, facing +z."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from skimage.measure import marching_cubes
from torch import Tensor
from trimesh import Trimesh
from trimesh.graph import connected_component_labels

from podia.config import Config
from podia.errors import InputError
from podia.models.eg3d.generator import TriPlaneField
from podia.models.volume import SURFACE_DENSITY, RadianceField, composite

MeshFormat = Literal["glb", "ply", "obj", "stl"]

POINTS_PER_CALL = 2**18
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
    size = len(axis)
    grid = np.empty([size + 2] * 3, np.float32)
    slab = max(1, POINTS_PER_CALL // size**2)
    for start in range(0, size, slab):
        points = torch.cartesian_prod(axis[start : start + slab], axis, axis)
        grid[1:-1, 1:-1, 1:-1][start : start + slab] = density(points[None]).view(-1, size, size).cpu().numpy()
    low, high = grid[1:-1, 1:-1, 1:-1].min(), grid[1:-1, 1:-1, 1:-1].max()
    if not low < level < high:
        raise NoSurfaceError(f"There is no surface at level {level:g}: the density runs from {low:.3g} to {high:.3g}.")
    grid[[0, -1]] = grid[:, [0, -1]] = grid[:, :, [0, -1]] = low  # closes what the box cuts through
    vertices, faces, _, _ = marching_cubes(grid, level, gradient_direction="ascent")
    mesh = Trimesh(float(axis[0]) + (vertices - 1) * float(axis[1] - axis[0]), faces, process=False)
    pieces = connected_component_labels(mesh.edges, len(vertices))
    sizes = np.bincount(pieces)
    mesh.update_faces((sizes >= SMALLEST_PIECE * sizes.max())[pieces[faces[:, 0]]])
    mesh.remove_unreferenced_vertices()
    return mesh


def _surface_colours(field: RadianceField, mesh: Trimesh, reach: float, device: torch.device) -> np.ndarray:
    """sRGB bytes [V, 3]: what a short ray sees as it enters the surface at each vertex."""
    depths = torch.linspace(-reach / 4, reach, 8, device=device)
    surface = torch.tensor(np.stack([mesh.vertices, mesh.vertex_normals], 1), dtype=torch.float32, device=device)
    colours = []
    for part in surface.split(POINTS_PER_CALL // len(depths)):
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
    srgb = mesh.visual.vertex_colors[:, :3] / 255  # type: ignore[union-attr]
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    colours = (255 * linear).round().astype(np.uint8)
    Trimesh(mesh.vertices, mesh.faces, vertex_normals=mesh.vertex_normals, vertex_colors=colours, process=False).export(
        path
    )
