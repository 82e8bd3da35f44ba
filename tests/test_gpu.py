"""What only a GPU can show. Run with `make test-gpu`."""

import copy
from contextlib import contextmanager

import pytest
import torch
from helpers import DEVICE, MINI, relative_error, tiny_networks
from test_fit import fitter

from podia import load_generator
from podia.models.cameras import Rig
from podia.models.devices import CPU, Batch, place
from podia.models.diffusion.autoencoder import Autoencoder
from podia.models.diffusion.denoiser import Denoiser
from podia.models.diffusion.ppd import EncodedPairs, PpdConfig, ppd_trainer
from podia.models.diffusion.sampler import SamplingConfig, Translator
from podia.models.eg3d.finetune import FinetuneConfig, Finetuner
from podia.models.mesh import MeshConfig
from podia.models.paint import finished_mesh
from podia.models.seeding import row_streams
from podia.models.training import train
from podia.models.views import Subject, render_seeds

pytestmark = pytest.mark.skipif(DEVICE == CPU, reason="needs a GPU")


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def decibels(actual, expected):
    return 10 * torch.log10(4 / (actual.cpu().clamp(-1, 1) - expected.clamp(-1, 1)).square().mean())


def ppd(device):
    torch.manual_seed(0)
    pairs = EncodedPairs(torch.randn(8, 4, 16, 16), ["pig", "wolf"] * 4, torch.arange(8), torch.randn(8, 1, 16, 16))
    denoiser = Denoiser.load(MINI / "depth-diffusion", pairs.texts, device, for_training=True)
    return ppd_trainer(denoiser, pairs, PpdConfig(learning_rate=1e-3))


@pytest.mark.parametrize("micro_batch", [4, 8])
def test_a_fine_tuning_step_never_drains_the_gpu(micro_batch):
    networks = (place(network, DEVICE) for network in tiny_networks())
    pixels, cameras = torch.randint(256, (10, 3, 16, 16), dtype=torch.uint8), Rig().cameras(torch.linspace(5, 30, 10))
    trainer = Finetuner(FinetuneConfig(batch=8, mirror=True), *networks, pixels, cameras, micro_batch)
    trainer.ada.p.fill_(0.5)
    trainer.step(0)
    with never_waiting():
        losses = [trainer.step(index) for index in range(15, 17)]
    assert all(loss.isfinite() for loss in losses[1].values()) and len(losses[1]) == 5


def test_a_fast_step_follows_the_cpus():
    on_gpu, on_cpu = (train(fitter(device=device), 4, seed=0) for device in (DEVICE, CPU))
    assert on_gpu["pixels"] == pytest.approx(on_cpu["pixels"], rel=0.1)


def test_replayed_training_follows_ordinary_training():
    replayed, ordinary = ppd(DEVICE), ppd(DEVICE)
    start = copy.deepcopy(ordinary.module)
    ordinary.differentiate = ordinary.differentiate.work
    assert train(replayed, 6, seed=0)["loss"] == pytest.approx(train(ordinary, 6, seed=0)["loss"], rel=0.03)
    moves = [trainer.module.conv_in.weight - start.conv_in.weight for trainer in (replayed, ordinary)]
    assert relative_error(*moves) < 0.2
    with never_waiting():
        replayed.step(6)


def test_translation_matches_the_cpu_and_never_drains_the_gpu():
    generator = load_generator("mini", device="cpu")
    sources, results = render_seeds(generator, range(8), generator.config.rig.cameras().expand(8, -1)), []
    for device in (DEVICE, CPU):
        parts = Autoencoder(MINI / "diffusion", device), Denoiser.load(MINI / "diffusion", ["horse"], device)
        translator = Translator(*parts, SamplingConfig(steps=16, return_step=700, guidance=3.5))
        with never_waiting():
            results.append(translator(sources, ["horse"] * 8, row_streams(0, "test", range(8))))
    print(f"translation: {decibels(*results):.1f} dB")
    assert decibels(*results) > 30


def test_renders_and_meshes_match_the_cpu():
    generators = [load_generator("mini", device=str(device)) for device in (DEVICE, CPU)]
    cameras = generators[0].config.rig.cameras(torch.linspace(-30, 30, 4))
    assert decibels(*(render_seeds(generator, range(4), cameras) for generator in generators)) > 40
    actual, expected = (finished_mesh(Subject.of_seed(generator, 0), MeshConfig()) for generator in generators)
    assert actual.is_watertight and actual.volume == pytest.approx(expected.volume, rel=0.01)


def test_a_batch_shrinks_to_fit():
    per_row = int(0.3 * torch.cuda.mem_get_info()[1])
    batch = Batch(64)
    assert (
        sum(batch.over(64, lambda rows: len(torch.empty(batch.size, per_row // 8, dtype=torch.uint8, device=DEVICE))))
        >= 64
    )
    assert batch.size <= 16
    torch.cuda.empty_cache()
