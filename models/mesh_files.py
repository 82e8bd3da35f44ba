"""Meshes and volumes on disk."""

import math
from pathlib import Path
from typing import Literal

import mrcfile
import numpy as np
from torch import Tensor
from trimesh import Scene, Trimesh
from trimesh.scene import Camera
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial, SimpleMaterial

from podia.models.cameras import Rig

MeshFormat = Literal["glb", "ply", "obj", "stl", "mrc"]
TEXTURED_FORMATS = ("glb", "obj")


def save_mesh(mesh: Trimesh, path: Path, rig: Rig) -> None:
    """The format follows the suffix. A textured OBJ comes with a material and a PNG of the same name."""
    if path.suffix == ".glb":
        _scene(mesh, rig).export(path, include_normals=True)
    elif isinstance(mesh.visual, TextureVisuals):
        mesh.visual.material = SimpleMaterial(mesh.visual.material.image, diffuse=(255,) * 4, name=path.stem)
        mesh.export(path, mtl_name=f"{path.stem}.mtl")
    else:
        mesh.export(path)


def _scene(mesh: Trimesh, rig: Rig) -> Scene:
    """A matte mesh, and the camera of its frontal render. Without a material, glTF would make it metal."""
    matte = PBRMaterial(metallicFactor=0.0, roughnessFactor=1.0)
    if isinstance(mesh.visual, TextureVisuals):
        matte.baseColorTexture = mesh.visual.material.image
        visual = TextureVisuals(mesh.visual.uv, matte)
    else:
        visual = TextureVisuals(material=matte)
        visual.vertex_attributes["color"] = _linear(mesh.visual.vertex_colors)  # type: ignore[union-attr]
    normals = np.where(mesh.vertex_normals.any(1, keepdims=True), mesh.vertex_normals, (0, 0, 1))
    head = Trimesh(
        mesh.vertices, mesh.faces, vertex_normals=normals, visual=visual, metadata={"name": "head"}, process=False
    )
    angle = math.degrees(2 * math.atan(0.5 / rig.focal))
    pose = rig.cameras()[0, :16].view(4, 4).double().numpy() * (1, -1, -1, 1)  # glTF's looks along -z, with y up
    return Scene(head, camera=Camera("front", (512, 512), fov=(angle, angle)), camera_transform=pose)


def _linear(colours: np.ndarray) -> np.ndarray:
    """glTF's vertex colours are linear, unlike its textures and other formats' colours."""
    srgb = np.arange(256) / 255
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    return (255 * linear).round().astype(np.uint8)[colours]


def save_volume(densities: Tensor, spacing: float, path: Path) -> None:
    """Densities [x, y, z] about the origin, as ChimeraX reads them."""
    with mrcfile.new(path, densities.permute(2, 1, 0).contiguous().cpu().numpy(), overwrite=True) as file:
        file.voxel_size = spacing
        file.header.origin = tuple(-spacing * (size - 1) / 2 for size in densities.shape)
