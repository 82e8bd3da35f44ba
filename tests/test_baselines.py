"""The baselines' losses against values worked out by hand."""

import math

import pytest
import torch
from helpers import MINI, true_heads

from podia import load_generator
from podia.models.baselines.filters import FilterConfig
from podia.models.baselines.fusion import FusionConfig, diffusion_guidance, score_gradient, with_gradient
from podia.models.baselines.guided import GuidedTuner
from podia.models.baselines.nada import HyperDomainNetConfig, NadaConfig, angle_loss, clip_guidance, directional_loss
from podia.models.devices import CPU
from podia.models.diffusion.autoencoder import Autoencoder
from podia.models.diffusion.denoiser import Denoiser
from podia.models.encoders import Clip
from podia.models.mini.world import POSES
from podia.models.training import load_checkpoint, save_checkpoint, train

CLIP = Clip(MINI / "clip", CPU)
X, Y, Z = torch.eye(3)


def test_the_directional_loss():
    """From x to y is 45 degrees off the direction y, and from y to z is 135."""
    loss = directional_loss(torch.stack([Y, Z]), torch.stack([X, Y]), Y)
    assert float(loss) == pytest.approx((1 - math.sqrt(0.5) + 1 + math.sqrt(0.5)) / 2)
    assert float(directional_loss(Y[None], X[None], Y)) == pytest.approx(1 - math.sqrt(0.5))


def test_the_angle_loss():
    """Of three pairs, one's cosine has gone from 0 to 1."""
    assert float(angle_loss(torch.stack([X, X, Z]), torch.stack([X, Y, Z]))) == pytest.approx(1 / 3)
    assert float(angle_loss(torch.stack([Y, Z, X]), torch.stack([X, Y, Z]))) == 0


def test_the_score_gradient_reaches_the_latents():
    """At unit variance the noises are (1, -1) and (1, 1), and 1 - 0.75 of their difference is divided by 100."""
    gradient = score_gradient(torch.tensor([3.0, -3]).view(1, 2, 1, 1), torch.full([1, 2, 1, 1], 0.5), 0.75)
    latents = torch.randn(1, 2, 1, 1, requires_grad=True)
    with_gradient(latents, gradient).backward()
    assert latents.grad.flatten().tolist() == pytest.approx([0, -0.005], abs=1e-6)


def test_the_perceptual_distance_is_the_mean_gap_between_unit_features():
    one, other = true_heads("cat", 2)[0].split(1)
    layers = zip(CLIP(one)[1], CLIP(other)[1], strict=True)
    gaps = [float((2 - 2 * torch.cosine_similarity(a, b)).mean()) for a, b in layers]
    assert float(CLIP.distance(one, other)) == pytest.approx(sum(gaps) / len(gaps), rel=1e-3)


def test_fusions_regularisers_are_zero_until_the_images_differ():
    parts = Autoencoder.for_unet(MINI / "diffusion", CPU, lean=False), Denoiser.load(MINI / "diffusion", ["horse"], CPU)
    guidance, (humans, _) = diffusion_guidance(FusionConfig(), *parts, CLIP, ["horse"]), true_heads("human", 2)
    same, moved = (guidance(humans.clone().requires_grad_(), x, torch.tensor([0, 0])) for x in (humans, humans.flip(0)))
    assert same["direction"] < 1e-6 * moved["direction"] and same["perceptual"] < 1e-6 * moved["perceptual"]
    assert same["distillation"] > 0 and same["distillation"].requires_grad


def test_the_filters_keep_what_passes_both_or_else_the_nearest():
    excess = FilterConfig().excess(torch.tensor([0.69, 0.71, 0.5, 0.1]), torch.tensor([149.0, 0, 300, 10]))
    assert FilterConfig().kept(excess) == [0, 3]
    assert FilterConfig(least_share=0.75).kept(excess) == [0, 1, 3]


@pytest.mark.parametrize("kind", [NadaConfig, HyperDomainNetConfig])
def test_tuning_moves_toward_the_text_leaves_the_rest_alone_and_resumes(kind, tmp_path):
    config = kind(steps=6, batch=2, learning_rate=0.02, templates=["{}"], checks=6)

    def tuner():
        guidance = clip_guidance(config, [CLIP], "human", ["horse"])
        return GuidedTuner(config, load_generator("mini", device="cpu"), POSES, guidance, CLIP, ["horse"])

    class Halfway:
        def load(self, read):
            return load_checkpoint(tmp_path / "half", resumed.parts)

    whole, stopped, resumed = tuner(), tuner(), tuner()
    matches = train(whole, 6, 0)["text_match"]
    assert float(whole.best.match) == pytest.approx(max(matches)) and max(matches) > matches[0]
    before, after = whole.source.state_dict(), whole.best.generator.state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all(name.startswith("backbone.synthesis") and "torgb" not in name for name in changed)
    save_checkpoint(tmp_path / "half", stopped.parts, 3, train(stopped, 3, 0))
    assert train(resumed, 6, 0, Halfway())["text_match"] == matches
