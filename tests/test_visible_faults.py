"""The measures of what a person sees. Each fails a generator that is known to be bad."""

import pytest
import torch
from helpers import MINI, Balls, true_heads

from podia import load_generator
from podia.models.cameras import Rig, project
from podia.models.devices import CPU
from podia.models.encoders import Clip
from podia.models.images import resize
from podia.models.mesh import MeshConfig, bare_mesh
from podia.models.metrics.detail import detail, spots
from podia.models.metrics.distributions import class_shares, diversity, diversity_at_any_pose, look_carried
from podia.models.metrics.problems import LEAST_DETAIL, LEAST_RELATIVE_DIVERSITY
from podia.models.metrics.topology import defects
from podia.models.views import Subject, render_seeds

CLIP = Clip(MINI / "clip", CPU)
YAW = torch.linspace(-20, 20, 30)
CAMERAS, ANGLES = Rig().cameras(YAW), torch.stack([YAW, 0 * YAW], 1)


@pytest.fixture(scope="module")
def faces():
    """Two sets of identities, and then a single one, from the same cameras."""
    generator = load_generator("mini", device="cpu")
    return [render_seeds(generator, seeds, CAMERAS, 1).clamp(-1, 1) for seeds in (range(30), range(30, 60), [0] * 30)]


def without_eyes(images, *sides):
    """Smudges the face around each of these eyes."""
    places, _ = project(torch.tensor([[0.075 * side, 0.05, 0.16] for side in sides]).expand(30, -1, -1), CAMERAS)
    pixels = torch.cartesian_prod(*[(torch.arange(64) + 0.5) / 64] * 2).flip(1)
    near = (torch.cdist(places, pixels[None]).amin(1) < 0.11).view(-1, 1, 64, 64)
    return torch.where(near, resize(resize(images, 8), 64), images)


def test_detail_falls_with_each_eye_that_is_lost_and_with_eyes_out_of_place(faces):
    def score(images):
        return detail(spots(faces[0]), spots(images), YAW)

    whole, one_eyed, eyeless = map(score, (faces[1], without_eyes(faces[1], 1), without_eyes(faces[1], 1, -1)))
    assert whole > 0.7 and whole - 0.1 > one_eyed > eyeless + 0.1
    assert max(eyeless, score(faces[1].roll(6, 2))) < LEAST_DETAIL


def test_one_head_from_many_sides_has_no_diversity(faces):
    targets, varied, single = map(CLIP.embed, faces)
    assert diversity(single) > 3 * diversity_at_any_pose(single, ANGLES)  # which its poses alone give
    assert diversity_at_any_pose(single, ANGLES) / diversity_at_any_pose(targets, ANGLES) < LEAST_RELATIVE_DIVERSITY
    assert diversity_at_any_pose(varied, ANGLES) / diversity_at_any_pose(targets, ANGLES) == pytest.approx(1, abs=0.4)


def test_a_look_is_carried_through_a_change_of_colour_and_not_through_a_shuffle(faces):
    before, after = CLIP.embed(faces[0]), CLIP.embed(0.8 * faces[0] + 0.2)
    assert look_carried(before, after) > 0.7 > 0.2 > abs(look_carried(before, after[torch.arange(30) * 7 % 30]))


def test_shares_find_a_lost_breed():
    breeds = ["pug", "husky", "beagle"]
    features = [CLIP.embed(true_heads(breed, 30)[0]) for breed in breeds]
    examples, made = torch.cat([x[:24] for x in features]), torch.cat([features[0][24:], features[1][24:26]])
    labels = [breed for breed in breeds for _ in range(24)]
    assert class_shares(made, examples, labels) == {"pug": 0.75, "husky": 0.25, "beagle": 0}


def ring(points, x=0.0):
    return 10 + 4000 * (0.04 - ((points[..., 0] - x).hypot(points[..., 1]) - 0.12).hypot(points[..., 2]))


@pytest.mark.parametrize(
    ("generator", "holes", "floaters"),
    [
        (Balls(((0, 0, 0), 0.2)), 0, 0),
        (Balls(((0, 0, 0), 0.2), ((0.28, 0, 0), 0.02), ((0, 0.28, 0), 0.05)), 0, 2),
        (Balls(density=ring), 1, 0),
        (Balls(density=lambda points: ring(points, -0.13).maximum(ring(points, 0.13))), 2, 0),
        (Balls(density=lambda points: 10 + 4000 * (0.05 - (points.norm(dim=-1) - 0.15).abs())), 0, 0),
    ],
)
def test_holes_and_floaters_are_counted_and_a_cavity_is_neither(generator, holes, floaters):
    assert defects(bare_mesh(Subject.of_seed(generator, 0), MeshConfig(resolution=48), specks=True)) == (
        holes,
        floaters,
    )
