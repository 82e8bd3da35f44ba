"""Each metric scores a known bad input worse than a good one."""

import numpy as np
import pytest
import scipy.linalg
import torch
from helpers import MINI, Balls, true_heads
from timm import create_model
from timm.models._hub import save_for_hf
from transformers import BitImageProcessor, CLIPModel, CLIPProcessor, Dinov2Config, Dinov2Model

from podia import load_generator
from podia.models.cameras import Rig
from podia.models.devices import CPU
from podia.models.encoders import Clip, load_encoder
from podia.models.images import from_bytes, stack_pictures, to_pictures
from podia.models.mesh import MeshConfig, bare_mesh
from podia.models.metrics.distributions import coverage, diversity, frechet_distance, kernel_distance, text_match
from podia.models.metrics.geometry import flatness, view_error
from podia.models.metrics.pose import PoseProbe
from podia.models.metrics.problems import problems
from podia.models.mini.evaluation import kinds_named, shape_errors, shares
from podia.models.mini.judge import Judge
from podia.models.mini.species import make_head
from podia.models.views import Subject
from podia.tasks.finetune import photograph

CLIP = Clip(MINI / "clip", CPU)
FRONT, SIDE = Rig().cameras(torch.tensor([0.0, 20])).split(1)


@pytest.fixture(scope="module")
def heads():
    return {kind: true_heads(kind, 40) for kind in ("human", "cat", "horse")}


def test_clip_gives_transformers_own_cosines(heads):
    pictures, texts = to_pictures(heads["horse"][0][:3]), ["horse", "pug dog"]
    inputs = CLIPProcessor.from_pretrained(MINI / "clip")(
        text=texts, images=pictures, padding=True, return_tensors="pt"
    )
    theirs = CLIPModel.from_pretrained(MINI / "clip", dtype=torch.float32)(**inputs)
    ours = CLIP.embed(from_bytes(stack_pictures(pictures))) @ CLIP.embed_texts(texts).T
    torch.testing.assert_close(ours, theirs.image_embeds @ theirs.text_embeds.T, atol=1e-4, rtol=0)


def test_timm_and_dinov2_folders_give_their_libraries_features(tmp_path):
    images, resnet = torch.rand(2, 3, 224, 224), create_model("resnet18.a1_in1k").eval()
    save_for_hf(resnet, tmp_path / "timm", safe_serialization=True)
    dino = Dinov2Model(Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)).eval()
    dino.save_pretrained(tmp_path / "dino")
    mean, deviation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    BitImageProcessor(image_mean=mean, image_std=deviation).save_pretrained(tmp_path / "dino")
    pixels = (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(deviation).view(3, 1, 1)
    for name, expected in (
        ("timm", resnet.forward_features(pixels).mean((2, 3))),
        ("dino", dino(pixels).pooler_output),
    ):
        encoder = load_encoder(tmp_path / name, CPU)
        torch.testing.assert_close(encoder(2 * images - 1)[0], expected, atol=1e-3, rtol=1e-3)
        assert encoder.distance(images, images).max() == 0 < encoder.distance(images, images.flip(0)).min()


def test_the_wrong_species_matches_worse_and_lies_farther(heads):
    horses, cats = (CLIP.embed(heads[kind][0]) for kind in ("horse", "cat"))
    text = CLIP.embed_texts(["horse"])
    assert text_match(horses, text) > text_match(cats, text) + 0.2
    assert kernel_distance(horses[:20], horses[20:]) < 0.2 * kernel_distance(horses[:20], cats[20:])
    assert coverage(horses[:20], horses[20:]) > 0.5 > coverage(horses[:20], cats)
    judge = Judge.load(MINI / "judge.safetensors")
    assert shares(judge.verdict(heads["cat"][0]).kinds) == {"cat": 1}


def test_one_repeated_image_has_no_diversity(heads):
    features = CLIP.embed(heads["horse"][0])
    pairs = [1 - float(a @ b) for i, a in enumerate(features) for b in features[:i]]
    assert diversity(features) == pytest.approx(np.mean(pairs), rel=1e-3)
    assert diversity(features[[0] * 9]) < 1e-9


def test_the_frechet_distance_is_its_formula():
    real, made = torch.randn(200, 4), 2 * torch.randn(200, 4) + 1
    a, b = np.cov(real.T), np.cov(made.T)
    expected = float((real.mean(0) - made.mean(0)).square().sum()) + np.trace(
        a + b - 2 * scipy.linalg.sqrtm(a @ b).real
    )
    assert frechet_distance(real, made) == pytest.approx(expected, rel=1e-3)


def test_a_probe_fitted_on_humans_and_cats_reads_horses_and_catches_mirrored_poses(heads):
    probe = PoseProbe(
        CLIP, [(heads[kind][0], torch.stack([heads[kind][1], torch.zeros(40)], 1)) for kind in ("human", "cat")]
    )
    images, yaw = heads["horse"]
    error, mirrored = ((probe(x)[:, 0] - yaw).abs().mean() for x in (images, images.flip(3)))
    assert error < 0.75 * yaw.abs().mean() < 0.6 * mirrored


def test_a_sheet_is_flat_at_any_slant_and_a_ball_is_not():
    ball, sheet = Balls(((0, 0, 0), 0.2)), Balls(density=lambda points: -4000 * (points[..., 2] + 0.3 * points[..., 0]))
    assert (
        float(flatness(ball.view(None, None, FRONT), FRONT)) == pytest.approx(1 - 2**0.5 / 3, abs=0.05)
        and flatness(sheet.view(None, None, FRONT), FRONT) > 0.97
    )
    assert flatness(Balls(((9, 9, 9), 0.1)).view(None, None, FRONT), FRONT) == 1


def test_training_warns_of_a_flat_shape_and_not_of_a_head(caplog):
    photograph(generator := load_generator("mini"))
    assert not caplog.messages
    generator.decoder.layers[1].bias[0] = 1e4  # solid everywhere, so every ray stops where it starts
    photograph(generator)
    assert "nearly flat" in caplog.text


def test_a_picture_that_does_not_turn_with_the_camera_is_inconsistent():
    ahead, aside = (Balls(((0, 0, 0), 0.25)).view(None, None, camera) for camera in (FRONT, SIDE))
    assert view_error(ahead, FRONT, aside, SIDE) < 0.4 * view_error(ahead, FRONT, ahead, SIDE)


def test_shape_error_is_the_distance_to_the_true_surface():
    horse = make_head("horse", torch.zeros(6))

    def swollen(by):
        generator = Balls(density=lambda points: 10 + 4000 * (by - horse.distance(points[0])[None]))
        return bare_mesh(Subject.of_seed(generator, 0), MeshConfig(resolution=64))

    exact = swollen(0)
    assert max(shape_errors(exact, ["horse"])) < 0.006
    assert shape_errors(swollen(0.02), ["horse"]) == pytest.approx((0.02, 0.02), abs=0.005)
    to_elephant, missing_ears = shape_errors(exact, ["elephant"])
    assert missing_ears > 1.5 * to_elephant > 0.02


def test_a_species_stands_for_its_breeds_unless_one_is_named():
    assert kinds_named(["dog"]) == ["beagle", "pug", "husky", "rottweiler"]
    assert kinds_named(["pug dog", "horse"]) == ["pug", "horse"]


HEALTHY = {
    "diversity": 0.1,
    "source_diversity": 0.3,
    "flatness": 0.5,
    "yaw_error_deg": 3,
    "text_match": 0.5,
    "source_text_match": 0,
}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"diversity": 0.001}, "collapsed"),
        ({"flatness": 0.95}, "flat"),
        ({"yaw_error_deg": 17}, "pose is lost"),
        ({"text_match": 0}, "no better"),
        ({"relative_diversity": 0.1}, "10% as much as the targets"),
        ({"detail": 0.2}, "eyes are missing"),
        ({"holes": 2}, "have holes"),
        ({"subclass_shares": {"pug": 0.9, "husky": 0.1}}, "10% of the images are 'husky'"),
        ({"targets_yaw_spread_deg": 1}, "hardly vary in pose"),
    ],
)
def test_each_failure_is_told_in_words_with_what_to_try(change, words):
    (told,) = problems(HEALTHY | change, frontal_error=17.5)
    assert words in told and "try" in told.lower() and not list(problems(HEALTHY, 17.5))
