"""Small networks and settings for quick tests."""

import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from unittest import mock

import torch

from podia.models import kernels
from podia.models.devices import CPU, choose_device, place
from podia.models.eg3d.discriminator import Discriminator, DiscriminatorConfig
from podia.models.eg3d.generator import Generator, GeneratorConfig, UpsamplerConfig
from podia.models.volume import Volume
from podia.presets import FOLDER

MINI = FOLDER / "mini"
DEVICE = choose_device()

# The mini preset with next to no work in each stage.
QUICK = {
    "render.count": 6,
    "pairs.count": 4,
    "pairs.sampling.steps": 3,
    "ppd.epochs": 1,
    "ppd.batch": 8,
    "synthesize.count": 6,
    "synthesize.sampling.steps": 4,
    "finetune.kimg": 0.008,
    "finetune.batch": 4,
    "export.seeds": [0],
    "export.frames": 2,
    "export.mesh.resolution": 32,
}


def set_options(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def run_podia(*arguments, **options):
    command = [sys.executable, "-m", "podia", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def kernels_on(enabled):
    """Chooses between the kernels and their twins, whatever the device."""
    return mock.patch.object(kernels, "runs_kernels", lambda device: enabled)


def relative_error(actual, expected):
    actual, expected = (x.detach().flatten().float().cpu() for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-20))


def tiny_networks(seed=0):
    torch.manual_seed(seed)
    config = GeneratorConfig(
        z_dim=8,
        w_dim=8,
        widths=(8, 8),
        plane_channels=4,
        decoder_width=8,
        feature_channels=4,
        render_resolution=8,
        volume=Volume(coarse_samples=6, fine_samples=4),
        upsampler=UpsamplerConfig(input_resolution=8, output_resolution=16, widths=(8, 8)),
    )
    return place(Generator(config), CPU), place(
        Discriminator(DiscriminatorConfig(widths=(8, 8, 8), mapping_layers=1)), CPU
    )


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
