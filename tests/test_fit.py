"""The fast recipe's parts, each against an answer that is known."""

import pytest
import torch
from helpers import MINI, Balls, kernels_on, relative_error, tiny_networks, true_heads
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from scipy.stats import kstest
from test_finetune import state

from podia import InputError, load_generator
from podia.flows.request import Request
from podia.models import training
from podia.models.cameras import Rig, angles_of, mirror
from podia.models.devices import CPU, place
from podia.models.eg3d import updates
from podia.models.eg3d.finetune import FinetuneConfig
from podia.models.encoders import load_encoder
from podia.models.fit import priors
from podia.models.fit.config import FitConfig
from podia.models.fit.latents import assign_latents
from podia.models.fit.muon import Muon
from podia.models.fit.registration import MIRROR, Corrections, moved
from podia.models.fit.trainer import Fitter
from podia.models.images import to_bytes
from podia.models.seeding import seeded
from podia.models.training import train
from podia.models.views import Subject
from podia.storage.checkpoints import StoredCheckpoints
from podia.storage.manifest import Spec
from podia.storage.store import Store

EVERYTHING = {"perceptual_weight": 1, "feature_weight": 1, "smooth_weight": 1, "dome_weight": 1, "lopsided": 2}


def fitter(micro_batch=4, device=CPU, **settings):
    generator, _ = tiny_networks()
    pixels, cameras = torch.randint(256, (6, 3, 16, 16), dtype=torch.uint8), Rig().cameras(torch.linspace(5, 30, 6))
    config = FitConfig(**{"kimg": 0.016, "patch_sizes": (8, 16), "patch_width": 8} | EVERYTHING | settings)
    encoder = load_encoder(MINI / "clip", device) if config.needs_encoder else None
    return Fitter(config, place(generator, device), pixels, cameras, range(6), encoder, micro_batch)


def gradients_of_a_step(trainer):
    """The generator's and the discriminator's, and the cameras' corrections."""
    seen, networks = [], (trainer.generator, trainer.discriminator)
    trainer.optimisers["generator_adam"].register_step_pre_hook(
        lambda *_: seen.extend(
            torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None]) for network in networks
        )
    )
    with seeded(0):
        trainer.step(3)
    return [*seen, trainer.corrections.twists.flatten()]


def test_a_resumed_fit_is_bit_for_bit_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(training, "CHECKPOINT_SHARE", float("inf"))
    checkpoints = StoredCheckpoints(Store(str(tmp_path)), Spec(stage="finetune", version=1, config={}))
    unbroken, resumed, steps_seen = fitter(), fitter(), []
    history = train(unbroken, 4, seed=0)
    train(fitter(), 2, seed=0, checkpoints=checkpoints)
    assert train(resumed, 4, seed=0, checkpoints=checkpoints, progress=steps_seen.append) == history
    assert steps_seen == [2, 3, 4] and unbroken.corrections.twists.any()
    torch.testing.assert_close(state(resumed), state(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize("micro_batch", [1, 3])
def test_splitting_the_batch_changes_no_gradient_and_no_camera(micro_batch):
    for expected, actual in zip(*(gradients_of_a_step(fitter(size)) for size in (4, micro_batch)), strict=True):
        assert relative_error(actual, expected) < 1e-3


def test_the_kernels_and_bfloat16_follow_the_plain_step(monkeypatch):
    monkeypatch.setattr("podia.models.fit.trainer.PRIOR_POINTS", 8)  # Triton's interpreter is slow
    exact = gradients_of_a_step(fitter(batch=1))
    trainer = fitter(batch=1)
    with kernels_on(True):
        assert max(map(relative_error, gradients_of_a_step(trainer), exact)) < 1e-2
    monkeypatch.setattr(updates, "mixed_precision", lambda device: torch.autocast("cpu", torch.bfloat16))
    for expected, actual in zip(exact, gradients_of_a_step(fitter(batch=1)), strict=True):
        assert not torch.equal(actual, expected) and torch.cosine_similarity(actual, expected, 0) > 0.9


def test_each_network_learns_only_from_its_own_loss():
    weights = dict.fromkeys([name for name in FitConfig.model_fields if name.endswith("_weight")], 0)
    of_generator, of_discriminator, _ = gradients_of_a_step(fitter(**weights))
    assert not of_generator.any()
    torch.testing.assert_close(gradients_of_a_step(fitter(**weights | {"patch_weight": 5}))[1], of_discriminator)


def test_latents_are_standard_normal_and_tell_kinds_apart_at_any_pose():
    images, yaw = map(torch.cat, zip(true_heads("pug", 40), true_heads("husky", 40), strict=True))
    own, is_pug = torch.randn(80, 16, generator=torch.manual_seed(0)), torch.arange(80) < 40
    z, mirrored = assign_latents(to_bytes(images), torch.stack([yaw, 0 * yaw], 1), own, components=6).latents
    assert torch.equal(z, mirrored) and kstest(z.flatten(), "norm").pvalue > 0.05
    assert torch.linalg.matrix_rank(z - own, rtol=1e-3) == 6
    apart = z @ (z[is_pug].mean(0) - z[~is_pug].mean(0))
    assert ((apart > apart.median()) == is_pug).float().mean() > 0.9


def test_a_lopsided_component_is_turned_round_by_a_mirror():
    light = torch.linspace(-0.5, 0.5, 20)
    pixels = to_bytes((light.view(-1, 1, 1, 1) * torch.linspace(-1, 1, 16)).expand(-1, 3, 16, 16))
    z, mirrored = assign_latents(pixels, torch.zeros(20, 2), torch.randn(20, 8), components=2, lopsided=1).latents
    change = (z - mirrored) @ (z - mirrored)[-1]
    assert torch.stack([change, light]).corrcoef()[0, 1] > 0.95


@given(st.lists(st.floats(-0.2, 0.2), min_size=6, max_size=6), st.floats(-60, 60))
def test_a_twist_is_a_rigid_motion_and_has_a_mirror_image(twist, yaw):
    camera, twists = Rig().cameras(yaw, 10), torch.tensor([twist])
    pose = torch.tensor(Rotation.from_rotvec(twist[:3]).as_matrix()).float() @ camera[0, :12].view(3, 4)
    pose[:, 3] += twists[0, 3:]
    torch.testing.assert_close(moved(camera, twists)[0, :12], pose.flatten(), atol=0.01, rtol=0)
    torch.testing.assert_close(moved(mirror(camera), twists * torch.tensor(MIRROR)), mirror(moved(camera, twists)))


def test_a_camera_that_is_six_degrees_off_is_corrected_in_three_visits():
    subject, corrections = Subject.of_seed(load_generator("photos", device="cpu"), 0), Corrections(1, 4, 0.01)
    target, labelled, twists = subject.view(Rig().cameras(16, -4)).image, Rig().cameras(10, 0), torch.zeros(1, 6)
    for _ in range(3):
        twists = corrections.improved(subject.view(moved(labelled, twists)), target, labelled, twists)
    assert angles_of(moved(labelled, twists))[0].tolist() == pytest.approx([16, -4], abs=0.7)


def test_a_ring_a_cavity_and_a_floater_are_hollow_and_a_ball_is_not():
    points, shrink = 0.7 * torch.rand(1, 20_000, 3) - 0.35, 1 - torch.rand(1, 20_000, 1) / 2
    ring = Balls(density=lambda p: 10 + 4000 * (0.06 - (p[..., :2].norm(dim=-1) - 0.2).hypot(p[..., 2])))
    shell = Balls(density=lambda p: 10 + 4000 * (0.04 - (p.norm(dim=-1) - 0.2).abs()))
    ball, floater = ((0, 0, 0), 0.15), ((0.28, 0, 0), 0.05)
    least = min(priors.hollowness(shape, points, shrink) for shape in (ring, shell, Balls(ball, floater)))
    assert priors.hollowness(Balls(ball), points, shrink) < least / 100


def test_muon_moves_a_kernel_equally_in_every_direction():
    kernel = torch.zeros(8, 4, 3, 3)
    kernel.grad = torch.randn_like(kernel) * torch.logspace(0, -1.5, 8).view(-1, 1, 1, 1)
    Muon([kernel], 0.1).step()
    left, _, right = torch.linalg.svd(kernel.grad.flatten(1), full_matrices=False)
    assert relative_error(kernel, -0.1 * 6 * left @ right) < 0.35


@pytest.mark.parametrize("preset", ["full", "mini"])
def test_fast_replaces_the_finetune_table_and_nothing_else(preset):
    paper, fast = (Request(prompt="a horse", preset=preset, settings={"fast": x}).recipe() for x in (False, True))
    assert (type(paper.finetune), type(fast.finetune)) == (FinetuneConfig, FitConfig)
    assert {name for name, value in paper if value != getattr(fast, name)} == {"fast", "finetune"}
    assert Request(prompt="", preset=preset, settings={"fast": True, "finetune.kimg": 7}).recipe().finetune.kimg == 7
    for settings in ({"fast": True, "finetune.r1_gamma": 1}, {"finetune.patch_weight": 1}):
        with pytest.raises(InputError, match="belongs to the other recipe"):
            Request(prompt="", preset=preset, settings=settings).recipe()
