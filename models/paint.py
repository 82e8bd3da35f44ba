"""Colour for a mesh, from the generator's finished views: by vertex, or baked into a UV texture."""

import numpy as np
import torch
import xatlas
from PIL import Image
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import grid_sample, max_pool2d, normalize
from trimesh import Trimesh
from trimesh.visual import TextureVisuals

from podia.models.cameras import project
from podia.models.images import to_bytes
from podia.models.mesh import MeshConfig, bare_mesh, within_budget
from podia.models.raster import fragments, visible
from podia.models.views import Subject

VIEWS = ((0, 0), (-30, 0), (30, 0), (0, 15), (0, -15))  # yaw and pitch
NEAREST_AMONG = 5000


def finished_mesh(subject: Subject, config: MeshConfig) -> Trimesh:
    mesh = within_budget(bare_mesh(subject, config), config)
    if config.texture:
        return _textured(subject, mesh, config.texture_size)
    mesh.visual.vertex_colors = _colours(subject, mesh, *_tensors(mesh.vertices, mesh.vertex_normals))  # type: ignore[union-attr]
    return mesh


def _tensors(*arrays: np.ndarray) -> list[Tensor]:
    return [torch.tensor(array, dtype=torch.float32) for array in arrays]


def _textured(subject: Subject, mesh: Trimesh, size: int) -> Trimesh:
    atlas, packing = xatlas.Atlas(), xatlas.PackOptions()
    packing.resolution, packing.padding = size, 2
    atlas.add_mesh(mesh.vertices, mesh.faces)
    atlas.generate(pack_options=packing)
    originals, faces, uv = atlas[0]
    cut = Trimesh(mesh.vertices[originals], faces, vertex_normals=mesh.vertex_normals[originals], process=False)

    corners, attributes = torch.tensor(cut.faces), torch.cat(_tensors(cut.vertices, cut.vertex_normals), 1)
    texels, face, weights = map(torch.cat, zip(*fragments(torch.tensor(uv)[corners], size), strict=True))
    points, normals = (weights[:, None] @ attributes[corners[face]])[:, 0].chunk(2, 1)
    colours, empty = np.zeros((size * size, 3), np.uint8), np.ones(size * size, bool)
    colours[texels], empty[texels] = _colours(subject, mesh, points, normalize(normals)), False
    # Each gap takes the nearest colour, so that filtering shows no seams.
    rows, columns = distance_transform_edt(empty.reshape(size, size), return_distances=False, return_indices=True)
    cut.visual = TextureVisuals(uv, image=Image.fromarray(colours.reshape(size, size, 3)[rows, columns][::-1]))
    return cut


def _colours(subject: Subject, mesh: Trimesh, points: Tensor, normals: Tensor) -> np.ndarray:
    """sRGB bytes [M, 3] at surface points. Views count by how squarely they see one; the unseen copy a neighbour."""
    device, rig = subject.ws.device, subject.generator.config.rig
    vertices, faces = _tensors(mesh.vertices)[0].to(device), torch.tensor(mesh.faces, device=device)
    points, normals = points.to(device), normals.to(device)
    total, weight = torch.zeros_like(points), points.new_zeros(len(points))
    for camera in rig.cameras(*torch.tensor(VIEWS).T).to(device).split(1):
        view, grid = subject.view(camera), 2 * project(points[None], camera)[0][:, None] - 1
        inland = -max_pool2d(-view.opacity, 3, 1, 1)  # an outline's pixels hold some of the background
        colour, inside = (
            grid_sample(x.float(), grid, padding_mode="border", align_corners=False)[0, :, 0]
            for x in (view.image, inland)
        )
        facing = (normalize(camera[0, 3:12:4] - points) * normals).sum(1).clamp_min(0)
        share = visible(points, vertices, faces, camera[0]) * facing**2 * inside[0].clamp_min(0.05) ** 4
        total, weight = total + share[:, None] * colour.T, weight + share
    colours, points = to_bytes(total / weight.clamp_min(1e-12)[:, None]).cpu().numpy(), points.cpu()
    seen = (weight >= 1e-3 * weight.max()).cpu().numpy()
    few = np.flatnonzero(seen)[:: max(1, int(seen.sum()) // NEAREST_AMONG)]
    colours[~seen] = colours[few[KDTree(points[few]).query(points[~seen], eps=0.1, workers=-1)[1]]]
    return colours
