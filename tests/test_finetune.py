"""Algorithm 3's loop, and the training loop under it."""

import pytest
import torch
from helpers import tiny_networks

from podia import DivergedError, InputError
from podia.models import training
from podia.models.album import Album
from podia.models.cameras import Rig, mirror
from podia.models.eg3d import updates
from podia.models.eg3d.augment import Augmentation
from podia.models.eg3d.finetune import AdaptiveProbability, FinetuneConfig, Finetuner
from podia.models.seeding import seeded, shuffled_rows
from podia.models.training import train
from podia.storage.checkpoints import StoredCheckpoints
from podia.storage.manifest import Spec
from podia.storage.store import Store


def finetuner(micro_batch=8, p=0.5, **settings):
    generator, discriminator = tiny_networks()
    pixels, cameras = torch.randint(256, (10, 3, 16, 16), dtype=torch.uint8), Rig().cameras(torch.linspace(5, 30, 10))
    config = FinetuneConfig(
        **{"batch": 8, "kimg": 0.064, "blur_sigma": 1, "blur_share": 1, "r1_interval": 3} | settings
    )
    trainer = Finetuner(config, generator, discriminator, pixels, cameras, micro_batch)
    trainer.ada.p.fill_(p)
    return trainer


def state(trainer):
    return {name: part.state_dict().get("state", part.state_dict()) for name, part in trainer.parts.items()}


def gradients_of_a_step(trainer):
    seen = []
    for adam in (trainer.generator_adam, trainer.discriminator_adam):
        parameters = adam.param_groups[0]["params"]
        adam.param_groups[0]["lr"] = 0.0
        adam.register_step_pre_hook(
            lambda *_, ps=parameters: seen.append(torch.cat([p.grad.flatten() for p in ps if p.grad is not None]))
        )
    with seeded(0):
        trainer.step(0)
    return seen


def test_a_resumed_run_is_bit_for_bit_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(training, "CHECKPOINT_SHARE", float("inf"))
    checkpoints = StoredCheckpoints(Store(str(tmp_path)), Spec(stage="finetune", version=1, config={}))
    unbroken, resumed, steps_seen = finetuner(mirror=True), finetuner(mirror=True, p=0), []
    history = train(unbroken, 8, seed=0)
    train(finetuner(mirror=True), 5, seed=0, checkpoints=checkpoints)
    assert train(resumed, 8, seed=0, checkpoints=checkpoints, progress=steps_seen.append) == history
    assert steps_seen == [5, 6, 7, 8]
    torch.testing.assert_close(state(resumed), state(unbroken), rtol=0, atol=0)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 1


def test_an_album_resumes_from_a_checkpoint_that_has_none(tmp_path):
    checkpoints = StoredCheckpoints(Store(str(tmp_path)), Spec(stage="finetune", version=1, config={}))
    train(finetuner(), 3, seed=0, checkpoints=checkpoints, stopping=lambda: True)
    shades = iter(range(9))
    album = Album(finetuner(), 3, lambda: torch.full((1, 3, 4, 4), float(next(shades))))
    assert len(train(album, 3, seed=0, checkpoints=checkpoints)["generator"]) == 3
    assert album.pages[:, 0, 0, 0, 0].tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("micro_batch", [4, 5, 12])
def test_splitting_the_papers_batch_leaves_every_gradient_alone(micro_batch):
    whole, split = (gradients_of_a_step(finetuner(size, batch=20)) for size in (20, micro_batch))
    assert len(whole) == 4
    for expected, actual in zip(whole, split, strict=True):
        assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_regularisers_are_lazy_and_scaled_by_their_interval():
    history = train(finetuner(r1_interval=16), 17, seed=0)
    assert [len(history[name]) for name in ("generator", "density", "discriminator", "r1")] == [17, 5, 17, 2]
    lazy, eager = (
        gradients_of_a_step(finetuner(r1_interval=r1, density_interval=density)) for r1, density in ((16, 4), (1, 1))
    )
    for factor, actual, expected in zip((1, 4, 1, 16), lazy, eager, strict=True):
        torch.testing.assert_close(actual, factor * expected)


def test_r1_has_gradients_under_full_augmentation():
    *_, r1 = gradients_of_a_step(finetuner(p=1))
    assert r1.isfinite().all() and r1.norm() > 0


def test_adam_makes_up_for_lazy_steps():
    lazy = finetuner(betas=[0, 0.99], r1_interval=16).discriminator_adam.defaults
    assert lazy["lr"] == pytest.approx(0.00188235, rel=1e-5)
    assert lazy["betas"] == pytest.approx((0, 0.9905854))
    eager = finetuner(betas=[0, 0.99], r1_interval=1, density_weight=0)
    assert (eager.generator_adam.defaults["lr"], eager.discriminator_adam.defaults["betas"]) == (0.002, (0, 0.99))
    for each in (eager, finetuner(betas=[0, 0.99])):
        assert all(loss.isfinite() for loss in each.step(0).values())
    assert "density" not in train(eager, 1, seed=0)


@pytest.mark.parametrize("batch", [1, 3, 5, 10])
def test_a_batch_works_or_is_refused_up_front(batch):
    if batch < 4:
        assert len(train(finetuner(batch=batch), 1, seed=0)["r1"]) == 1
    else:
        with pytest.raises(InputError, match="multiple of 4"):
            finetuner(batch=batch)


def test_the_average_moves_half_way_in_one_half_life():
    trainer = finetuner(ema_kimg=0.008)
    before = trainer.average.get_parameter("decoder.net.0.weight").clone()
    train(trainer, 1, seed=0)
    after = trainer.generator.get_parameter("decoder.net.0.weight")
    assert not torch.equal(before, after)
    torch.testing.assert_close(trainer.average.get_parameter("decoder.net.0.weight"), (before + after) / 2)


def test_the_blur_is_gone_after_a_fifth_of_the_run():
    trainer, sigmas = finetuner(kimg=0.16, blur_sigma=10, blur_share=0.2), []
    draw = trainer._draw_distortion
    trainer._draw_distortion = lambda sigma: sigmas.append(sigma) or draw(sigma)
    train(trainer, 6, seed=0)
    assert list(dict.fromkeys(sigmas)) == [10, 7.5, 5, 2.5, 0]


@pytest.mark.parametrize("probability", [0, 1])
def test_pose_swapping_takes_the_previous_samples_camera(probability):
    _, cameras, condition = finetuner(swap_probability=probability)._draw_inputs(coins=8)
    assert torch.equal(condition, cameras[torch.arange(8) - probability])


def test_a_mirrored_image_has_a_mirrored_camera():
    trainer = finetuner(mirror=True)
    images, cameras = trainer._with_mirrors(torch.arange(10))
    flipped = cameras[:, 3] < 0
    assert 0 < flipped.sum() < 10
    torch.testing.assert_close(images[flipped], trainer.pixels[flipped].flip(3) / 127.5 - 1)
    torch.testing.assert_close(images[~flipped], trainer.pixels[~flipped] / 127.5 - 1)
    torch.testing.assert_close(cameras[flipped], mirror(trainer.cameras[flipped]))


def test_augmentation_probability_follows_overfitting():
    ada, config = AdaptiveProbability(torch.device("cpu")), FinetuneConfig()
    for positive, expected in [(80, 0.0008), (65, 0.0016), (63, 0.0008), (0, 0), (0, 0)]:
        ada.observe(torch.where(torch.arange(80) < positive, 2.0, -2.0))
        ada.adjust(80, config)
        assert float(ada.p) == pytest.approx(expected, abs=1e-9)


def test_each_transform_applies_with_probability_p():
    torch.manual_seed(0)
    drawn = Augmentation.draw(20_000, 512, 0.3)
    shares = [drawn.scale != 1, drawn.hue != 0, drawn.xfrac[:, 0] != 0, (drawn.rot_pre != 0) | (drawn.rot_post != 0)]
    assert [float(share.float().mean()) for share in shares] == pytest.approx([0.3] * 4, abs=0.015)
    assert torch.equal(drawn.xfrac[:, 0] != 0, drawn.xfrac[:, 1] != 0)


def test_divergence_fails_the_run():
    trainer = finetuner()
    trainer.generator.get_parameter("superresolution.block1.torgb.bias").data.fill_(torch.nan)
    with pytest.raises(DivergedError, match="generator is nan"):
        train(trainer, 2, seed=0)


def test_every_epoch_visits_every_row_once():
    rows = torch.cat([shuffled_rows(0, step, 4, 10) for step in range(5)]).tolist()
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert rows[:10] != rows[10:]


def test_a_step_in_bfloat16_follows_the_step_in_float32(monkeypatch):
    """The precision that GPUs train in, run here through the CPU's autocast."""
    exact = gradients_of_a_step(finetuner())
    monkeypatch.setattr("podia.models.eg3d.generator.EXACT_UP_TO", 4)
    monkeypatch.setattr(updates, "mixed_precision", lambda device: torch.autocast("cpu", torch.bfloat16))
    for expected, actual in zip(exact, gradients_of_a_step(finetuner()), strict=True):
        assert not torch.equal(actual, expected)
        assert torch.cosine_similarity(actual, expected, 0) > 0.95


def test_frozen_styles_stay_as_they_were():
    trainer = finetuner(freeze_styles=True)
    train(trainer, 1, seed=0)
    source = tiny_networks()[0].state_dict()
    moved = {name for name, value in trainer.generator.named_parameters() if not torch.equal(value, source[name])}
    assert "backbone.synthesis.b8.conv0.weight" in moved
    assert not moved & {"backbone.mapping.fc0.weight", "backbone.synthesis.b8.conv0.affine.weight"}
