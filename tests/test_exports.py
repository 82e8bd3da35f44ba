"""Meshes, videos and inversions, as an artist would open them."""

import json
import math
import struct
import weakref

import av
import mrcfile
import numpy as np
import pytest
import torch
import trimesh
from helpers import MINI, Balls, true_heads
from PIL import Image, ImageDraw

import podia
from podia.models import video
from podia.models.cameras import Rig
from podia.models.images import to_pictures
from podia.models.mesh_files import save_mesh
from podia.models.views import Subject

LOPSIDED = Balls(((0.08, -0.05, 0.03), 0.15), ((0.2, 0.06, 0.1), 0.07))


def gltf(path):
    data = path.read_bytes()
    return json.loads(data[20 : 20 + struct.unpack_from("<I", data, 12)[0]])


def photograph(path, size=256):
    """A GLB through its own camera, by the glTF specification: far faces first, each in its middle's colour."""
    tree, mesh = gltf(path), trimesh.load_mesh(path, process=False)
    (node,) = (node for node in tree["nodes"] if "camera" in node)
    local = trimesh.transform_points(mesh.vertices, np.linalg.inv(np.reshape(node["matrix"], (4, 4)).T))
    slope = math.tan(tree["cameras"][node["camera"]]["perspective"]["yfov"] / 2)
    pixels = size / 2 * (1 + local[:, :2] * (1, -1) / (-local[:, 2:] * slope))
    texture = mesh.visual.material.baseColorTexture
    colours = trimesh.visual.uv_to_color(mesh.visual.uv[mesh.faces].mean(1), texture)
    draw = ImageDraw.Draw(canvas := Image.new("RGBA", (size, size), (255, 255, 255, 0)))
    for face in local[mesh.faces, 2].mean(1).argsort():
        draw.polygon(pixels[mesh.faces[face]].flatten().tolist(), tuple(colours[face].tolist()))
    return np.asarray(canvas, float).reshape(64, size // 64, 64, size // 64, 4).mean((1, 3))


@pytest.mark.parametrize("form", ["glb", "obj", "ply", "stl"])
def test_a_lopsided_shape_is_neither_mirrored_nor_shifted(tmp_path, form):
    (path,) = podia.mesh(LOPSIDED, [0], tmp_path, resolution=64, format=form, faces=2000)
    mesh = trimesh.load_mesh(path)
    np.testing.assert_allclose(mesh.bounds, [(-0.07, -0.2, -0.12), (0.27, 0.13, 0.18)], atol=0.005)
    assert 1500 < len(mesh.faces) <= 2000 and mesh.volume > 0


def test_colours_land_on_their_own_side_and_a_textured_obj_has_its_files(tmp_path):
    painted = trimesh.load_mesh(podia.mesh(LOPSIDED, [0], tmp_path, resolution=64, format="ply")[0])
    paths = podia.mesh(LOPSIDED, [0, 1], tmp_path, resolution=32, format="obj", texture=True, texture_size=128)
    assert {path.name for path in tmp_path.glob("seed0001.*")} == {"seed0001.obj", "seed0001.mtl", "seed0001.png"}
    for mesh, colours in ((painted, painted.visual), (baked := trimesh.load_mesh(paths[1]), baked.visual.to_color())):
        clear = (np.abs(mesh.vertices[:, :2]) > 0.03).all(1) & (mesh.vertices[:, 2] > 0.08)
        assert ((colours.vertex_colors[clear, :2] > 128) == (mesh.vertices[clear, :2] > 0)).mean() > 0.98


def test_the_volume_has_its_ball_where_the_world_does(tmp_path):
    with mrcfile.open(
        podia.mesh(Balls(((0.1, -0.05, 0.2), 0.1)), [0], tmp_path, resolution=48, format="mrc")[0]
    ) as file:
        z, y, x = np.argwhere(file.data > 10).mean(0) * file.voxel_size.x + file.header.origin.x
    assert (x, y, z) == pytest.approx((0.1, -0.05, 0.2), abs=0.003)


def test_grey_is_linear_in_a_glb_and_not_in_a_ply(tmp_path):
    mesh = trimesh.creation.icosphere()
    mesh.visual.vertex_colors = (128, 128, 128)
    for name in ("ball.glb", "ball.ply"):
        save_mesh(mesh, tmp_path / name, Rig())
    assert trimesh.load_mesh(tmp_path / "ball.ply").visual.vertex_colors[0, 0] == 128
    (stored,) = trimesh.load_scene(tmp_path / "ball.glb").geometry.values()
    assert stored.visual.vertex_attributes["color"][0, 0] / 255 == pytest.approx(0.216, abs=0.002)
    assert gltf(tmp_path / "ball.glb")["materials"][0]["pbrMetallicRoughness"]["metallicFactor"] == 0


def test_a_textured_glb_looks_like_the_render_through_its_own_camera(tmp_path):
    generator = podia.load_generator("mini", device="cpu")
    seen = photograph(podia.mesh(generator, [3], tmp_path, texture=True, texture_size=256, faces=10_000)[0])
    rendering = Subject.of_seed(generator, 3).view(Rig().cameras())
    covered, solid = (
        seen[..., 3] > 127,
        torch.nn.functional.interpolate(rendering.opacity, 64, mode="bilinear")[0, 0].numpy() > 0.5,
    )
    error = np.mean((seen[..., :3] - np.asarray(to_pictures(rendering.image)[0])) ** 2)
    overlap, decibels = (covered & solid).sum() / (covered | solid).sum(), 10 * math.log10(255**2 / error)
    print(f"IoU {overlap:.3f}, {decibels:.1f} dB")
    assert overlap >= 0.9 and decibels > 22


def frames_of(path):
    with av.open(path) as film:
        return [frame.to_ndarray(format="rgb24").astype(float) for frame in film.decode()]


@pytest.mark.parametrize("name", ["film.mp4", "film.GIF"])
def test_a_video_shows_each_seed_beside_its_source_and_its_shape(tmp_path, name):
    frames = frames_of(podia.video(MINI / "cat", [5, 6], tmp_path / name, beside="mini", shape=True, frames=4, pitch=0))
    assert [frame.shape for frame in frames] == [(256, 384, 3)] * 4
    for column, generator in enumerate(("mini", MINI / "cat")):
        expected = Image.open(podia.render(generator, [6], tmp_path, yaw=20)[0]).resize((128, 128))
        assert np.abs(frames[1][128:, 128 * column : 128 * column + 128] - np.asarray(expected)).mean() < 3


def test_interpolation_passes_through_each_seed(tmp_path):
    frames = frames_of(podia.video("mini", [1, 2], tmp_path, interpolate=True, frames=4, yaw=0, pitch=0))
    ends = [np.asarray(Image.open(path).resize((128, 128))) for path in podia.render("mini", [1, 2], tmp_path)]
    gaps = [[np.abs(frame - end).mean() for end in ends] for frame in frames]
    assert gaps[0][0] < 3 and gaps[2][1] < 3 and min(gaps[1]) > max(gaps[0][0], gaps[2][1])


def test_frames_stream_and_planes_are_made_once(tmp_path):
    generator, made, alive = podia.load_generator("mini"), [], []
    generator.backbone.synthesis.register_forward_hook(lambda *_: made.append(None))

    def watched():
        for frame in video.film([generator], [0, 1], 0.7, video.VideoConfig(frames=12), lambda done: None):
            alive.append(weakref.ref(frame))
            assert sum(earlier() is not None for earlier in alive) <= 2
            yield frame

    video.write_video(watched(), tmp_path / "film.gif", 25)
    assert (len(made), len(alive)) == (2, 12)


def test_inverting_an_unseen_head_finds_its_yaw_and_looks_like_it(tmp_path):
    to_pictures(true_heads("human", 1, yaw=-22.0)[0])[0].resize((300, 300), Image.Resampling.LANCZOS).save(
        tmp_path / "me.png"
    )
    found = podia.invert(
        tmp_path / "me.png", "mini", tmp_path, settings={"export.frames": 2, "export.mesh.resolution": 32}
    )
    print(found)
    assert abs(found.yaw + 22) < 5 and found.psnr > 25 and all(path.stat().st_size for path in found.files)
    with pytest.raises(podia.InputError, match="not adapted from the source of mini"):
        podia.invert(tmp_path / "me.png", MINI / "cat", tmp_path)
