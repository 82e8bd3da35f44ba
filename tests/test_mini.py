"""The mini world, its shipped models and their rebuilding."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import MINI
from transformers import CLIPModel, CLIPProcessor

from podia import load_generator
from podia.cli import main
from podia.models.cameras import rays
from podia.models.cgnerf.conditions import FORMS
from podia.models.devices import CPU
from podia.models.images import to_pictures
from podia.models.mesh import MeshConfig, bare_mesh
from podia.models.mini.evaluation import shape_errors, shares
from podia.models.mini.judge import Judge
from podia.models.mini.photos import KIND_NAMES, biased_photos, draw_captions, photograph
from podia.models.mini.species import TRAITS, make_head
from podia.models.mini.world import POSES, RIG, UNIT, Blob, Head
from podia.models.pretrained import load_pretrained
from podia.models.seeding import seeded, stream
from podia.models.views import Subject, render_seeds
from podia.presets import read_settings

JUDGE = Judge.load(MINI / "judge.safetensors")


def sample_poses(count):
    return POSES.angles(torch.rand(count, 2, generator=stream("evaluation")))


@pytest.fixture(scope="module")
def unseen():
    with seeded("tests"):
        count = 6 * len(KIND_NAMES)
        return photograph(torch.arange(count) % len(KIND_NAMES), torch.randn(count, TRAITS), *sample_poses(count))


def test_a_sphere_renders_at_its_distance_and_size():
    sphere = Blob((0, 0, 0), (0.5, 0.5, 0.5), (1, 0, 0))
    view = Head([sphere], [sphere], (1, 1, 1)).render(RIG.cameras(20, 5)[0])
    radius = 0.5 * UNIT
    assert float(view.depth[0, 32, 32]) == pytest.approx(2.7 - radius, abs=1e-3)
    radius_in_pixels = (float(view.coverage.sum()) / torch.pi) ** 0.5
    assert radius_in_pixels == pytest.approx(64 * RIG.focal * radius / 2.7, abs=0.5)
    assert view.image[:, 0, 0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", KIND_NAMES)
def test_every_head_is_in_frame_and_its_depth_is_on_its_surface(kind):
    head, camera = make_head(kind, torch.zeros(TRAITS)), RIG.cameras(30)
    view, (origin, directions) = head.render(camera[0]), rays(camera, 64)
    assert view.coverage[0, [0, -1]].sum() == view.coverage[0, :, [0, -1]].sum() == 0
    surface = (origin + view.depth.view(1, -1, 1) * directions)[0, view.coverage.flatten() == 1]
    assert head.distance(surface).abs().median() < 1e-3


def test_the_photos_have_the_papers_two_biases():
    with seeded("tests"):
        photos = biased_photos(18 * 20)
        breeds = torch.tensor([KIND_NAMES.index(name) for name in ("beagle", "pug", "husky", "rottweiler")]).repeat(500)
        called_dog = breeds[[caption == "dog" for caption in draw_captions(breeds)]]
    in_profile = photos.yaw.abs() > 50
    assert in_profile[photos.kinds == KIND_NAMES.index("horse")].float().mean() > 0.4
    assert not in_profile[photos.kinds == KIND_NAMES.index("human")].any()
    assert (called_dog == breeds[0]).float().mean() > 0.7


def test_the_judge_is_right_about_heads_it_has_not_seen(unseen):
    verdict = JUDGE.verdict(unseen.images(torch.arange(len(unseen))))
    assert torch.equal(verdict.kinds, unseen.kinds)
    assert (verdict.judged_yaw - unseen.yaw).abs().mean() < 2


@pytest.mark.parametrize("kind", ["human", "cat"])
def test_the_generators_are_their_species_at_the_asked_pose_and_shape(kind):
    generator, (yaw, pitch) = load_generator(MINI / kind), sample_poses(32)
    seen = JUDGE.verdict(render_seeds(generator, range(32), RIG.cameras(yaw, pitch), 1))
    assert shares(seen.kinds) == {kind: 1} and (seen.judged_yaw - yaw).abs().mean() < 3
    assert max(shape_errors(bare_mesh(Subject.of_seed(generator, 0), MeshConfig(resolution=64)), [kind])) < 0.02


@pytest.mark.parametrize("view", FORMS.values())
def test_clip_names_heads_in_every_form(unseen, view):
    pictures = to_pictures(view(unseen.images(torch.arange(len(unseen)))))
    inputs = CLIPProcessor.from_pretrained(MINI / "clip")(
        text=KIND_NAMES, images=pictures, padding=True, return_tensors="pt"
    )
    guesses = load_pretrained(CLIPModel, MINI / "clip", CPU)(**inputs).logits_per_image.argmax(1)
    assert (guesses == unseen.kinds).float().mean() > 0.95


def test_the_shipped_models_fit_in_9_megabytes():
    assert sum(path.stat().st_size for path in MINI.rglob("*") if path.is_file()) < 9_000_000


def test_ppd_never_trains_on_the_far_species():
    assert not any(kind in str(read_settings("mini")["pairs"]) for kind in ("horse", "elephant", "rabbit", "dog"))


def test_the_rebuild_makes_every_shipped_file(tmp_path):
    def sizes(folder):
        return {path.relative_to(folder): path.stat().st_size // 100 for path in folder.rglob("*") if path.is_file()}

    assert (
        main(["rebuild-mini", "--effort=0.001", f"--out={tmp_path / 'mini'}", f"--scratch={tmp_path / 'scratch'}"]) == 0
    )
    assert sizes(tmp_path / "mini") == pytest.approx(sizes(MINI), abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["horse", "elephant"])
def test_adaptation_reaches_species_that_ppd_never_saw(kind):
    script = Path(__file__).parents[1] / "benchmarks" / "mini_quality.py"
    figures = json.loads(subprocess.run([sys.executable, script, kind], stdout=subprocess.PIPE, check=True).stdout)[
        kind
    ]
    assert figures["right_species"] >= 0.9
    assert figures["yaw_error_deg"] <= 8
    assert figures["variety_over_targets"] >= 0.5
    assert figures["depth_error_over_source"] <= 0.5
