"""Cameras, volume rendering and meshes against shapes whose answers are known."""

import json
import math

import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree
from skimage import measure
from torch.nn.functional import pad

from podia import InputError
from podia.generators import read_camera
from podia.models.cameras import Rig, angles_of, mirror, project, rays
from podia.models.eg3d.decode import NVIDIA_PLANES, DecoderWeights, decode, fold_planes
from podia.models.marching import marching_cubes
from podia.models.mesh import MeshConfig, NoSurfaceError, extract_surface
from podia.models.raster import visible
from podia.models.volume import Volume, render_rays

angles = st.floats(-80, 80)
AXIS = torch.linspace(-0.5, 0.5, 64)


def ball(centre, radius):
    return lambda points: 10 + 2000 * (radius - (points - torch.tensor(centre)).norm(dim=-1))


@given(angles, angles)
def test_the_middle_ray_passes_through_the_pivot(yaw, pitch):
    origin, directions = rays(Rig(pivot=(0.1, 0, 0.2)).cameras(yaw, pitch), 3)
    toward_pivot = torch.tensor([0.1, 0, 0.2]) - origin[0, 0]
    torch.testing.assert_close(directions[0, 4], toward_pivot / toward_pivot.norm())
    assert float(origin.norm()) == pytest.approx(2.7)


@given(angles, angles)
def test_a_mirrored_camera_has_the_opposite_yaw(yaw, pitch):
    torch.testing.assert_close(mirror(Rig().cameras(yaw, pitch)), Rig().cameras(-yaw, pitch))


def test_the_face_camera_spans_13_degrees_with_x_right_and_y_up():
    directions = rays(Rig().cameras(), 1000)[1].view(1000, 1000, 3)
    assert math.degrees(math.acos(directions[500, 0] @ directions[500, -1])) == pytest.approx(13.374, abs=0.02)
    assert directions[0, -1, 0] > 0 and directions[0, -1, 1] > 0


def test_camera_files_as_people_save_them(tmp_path):
    camera, path = Rig().cameras(20, 5), tmp_path / "camera.json"
    path.write_bytes(
        json.dumps([str(x) for x in camera[0].tolist()], indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    )
    torch.testing.assert_close(read_camera(path), camera)
    column_major = [*camera[0, :16].view(4, 4).T.flatten().tolist(), *camera[0, 16:].tolist()]
    for wrong, message in (([1] * 16, "has 16 numbers"), ({"a": 1}, "not a JSON list"), (column_major, "row by row")):
        path.write_text(json.dumps(wrong))
        with pytest.raises(InputError, match=message):
            read_camera(path)


@pytest.mark.parametrize(("plane", "expected"), [(0, (0.1, 0.2)), (1, (0.1, 0.3)), (2, (0.3, 0.1))])
def test_nvidias_planes_are_xy_xz_and_zx(plane, expected):
    ramp = (torch.arange(16) + 0.5) / 8 - 1
    planes = torch.zeros(3, 2, 16, 16)
    planes[plane] = 3 * torch.stack([ramp.expand(16, 16), ramp[:, None].expand(16, 16)])  # each texel holds its (u, v)
    for channel in (0, 1):
        passes_through = DecoderWeights(
            torch.eye(2), torch.full([2], 30.0), torch.eye(2)[[channel]], torch.tensor([-30.0])
        )
        density, _ = decode(
            torch.tensor([[[0.1, 0.2, 0.3]]]), fold_planes(planes.view(1, 6, 16, 16), NVIDIA_PLANES), passes_through
        )
        assert float(density) == pytest.approx(expected[channel], abs=1e-4)


@pytest.mark.parametrize("volume", [Volume(), Volume(even_in_disparity=True), Volume(limits=None)])
def test_a_ball_renders_at_its_distance(volume):
    def field(points):
        return ball((0.0, 0, 0), 0.1)(points), torch.full((1, 1, points.shape[1]), 0.25)

    colour, opacity, depth = render_rays(field, *rays(Rig().cameras(30), 3), volume)
    assert (float(colour[0, 0, 4]), float(opacity[0, 4]), float(depth[0, 4])) == pytest.approx(
        (0.25, 1, 2.61), abs=0.02
    )
    assert opacity[0, 0] < 1e-3 and depth.isfinite().all()


def test_a_mesh_is_in_world_units_closed_outward_and_without_specks():
    head, speck = ball((0.1, -0.05, 0.2), 0.2), ball((-0.4, 0.4, -0.4), 0.02)
    mesh = extract_surface(lambda points: head(points).maximum(speck(points)), (AXIS,) * 3, MeshConfig())
    assert mesh.is_watertight and mesh.body_count == 1
    np.testing.assert_allclose(mesh.center_mass, (0.1, -0.05, 0.2), atol=1e-3)
    assert mesh.volume == pytest.approx(4 / 3 * math.pi * 0.2**3, rel=0.01)


@given(st.integers(0, 10_000))
def test_marching_cubes_closes_any_surface(seed):
    """Noise has every ambiguous case. scikit-image joins those its own way, but crosses the same edges."""
    grid = pad(torch.randn(5, 6, 7, generator=torch.Generator().manual_seed(seed)), (1,) * 6, value=-1.0)
    vertices, faces = (x.numpy() for x in marching_cubes(grid, 0.1))
    mesh = trimesh.Trimesh(vertices, faces, process=False)
    assert mesh.is_watertight and mesh.is_winding_consistent and mesh.volume > 0
    expected = measure.marching_cubes(grid.numpy(), 0.1, method="lorensen")[0]
    assert len(vertices) == len(expected) and KDTree(expected).query(vertices)[0].max() < 1e-4


def test_only_small_pieces_are_dropped():
    balls = [ball((x, 0.0, 0), radius) for x, radius in ((-0.3, 0.15), (0.0, 0.1), (0.2, 0.015), (0.35, 0.05))]
    mesh = extract_surface(
        lambda points: torch.stack([each(points) for each in balls]).amax(0), (AXIS,) * 3, MeshConfig()
    )
    assert sorted(round(piece.center_mass[0], 2) for piece in mesh.split()) == [-0.3, 0, 0.35]


def test_rays_traced_in_pieces_equal_rays_traced_together():
    def field(points):
        return ball((0.0, 0, 0), 0.1)(points), points.mT.sin()

    bundle = rays(Rig().cameras(torch.tensor([-20.0, 30])), 40)
    with torch.no_grad():
        pieces = render_rays(field, *bundle, Volume(limits=None))
    torch.testing.assert_close(pieces, render_rays(field, *bundle, Volume(limits=None)), atol=1e-4, rtol=0)


def test_a_shape_that_leaves_the_box_is_closed():
    assert extract_surface(ball((0.0, -0.5, 0), 0.2), (AXIS,) * 3, MeshConfig()).is_watertight


@pytest.mark.parametrize(("value", "shown"), [(3.0, "from 3 to 3"), (math.nan, "from nan")])
def test_a_level_out_of_range_gives_the_range(value, shown):
    with pytest.raises(NoSurfaceError, match=shown):
        extract_surface(lambda points: torch.full(points.shape[:2], value), (AXIS,) * 3, MeshConfig())


def test_a_back_wall_goes_and_a_long_snout_stays():
    head, snout = ball((0.0, 0, -0.1), 0.25), ball((0.0, 0, 0.3), 0.18)

    def density(points):
        return torch.stack([head(points), snout(points), 10 + 2000 * (-0.3 - points[..., 2])]).amax(0)

    mesh = extract_surface(density, (AXIS,) * 3, MeshConfig())
    np.testing.assert_allclose(mesh.bounds, [(-0.25, -0.25, -0.27), (0.25, 0.25, 0.48)], atol=0.02)


def test_smoothing_takes_out_spikes_without_shrinking():
    def rough(points):
        return ball((0.0, 0, 0), 0.3)(points) + 8 * (9999 * points).sin().sum(-1)

    raw, smooth = (extract_surface(rough, (AXIS,) * 3, MeshConfig(smoothing=rounds)) for rounds in (0, 10))
    assert np.linalg.norm(smooth.vertices, axis=1).std() < 0.8 * np.linalg.norm(raw.vertices, axis=1).std()
    assert smooth.volume == pytest.approx(raw.volume, rel=0.01)


@given(angles, angles)
def test_projection_undoes_rays_and_a_camera_knows_its_angles(yaw, pitch):
    camera = Rig(pivot=(0, 0, 0.2)).cameras(yaw, pitch)
    origin, directions = rays(camera, 2)
    place, distance = project(origin + 2.5 * directions, camera)
    assert place.flatten().tolist() == pytest.approx([0.25, 0.25, 0.75, 0.25, 0.25, 0.75, 0.75, 0.75], abs=1e-4)
    assert distance[0].tolist() == pytest.approx([2.5] * 4, abs=1e-4)
    assert angles_of(camera)[0].tolist() == pytest.approx([yaw, pitch], abs=1e-3)


def test_a_camera_sees_the_near_cap_of_a_ball():
    mesh = trimesh.creation.icosphere(4, 0.25)
    vertices = torch.tensor(mesh.vertices).float()
    seen = visible(vertices, vertices, torch.tensor(mesh.faces), Rig().cameras(90)[0])
    assert seen[vertices[:, 0] > 0.08].all() and not seen[vertices[:, 0] < -0.01].any()
