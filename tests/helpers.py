"""Small networks and settings for quick tests."""

import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from unittest import mock

import torch
from playwright.sync_api import sync_playwright

from podia.models import kernels
from podia.models.cameras import rays
from podia.models.devices import CPU, choose_device, place
from podia.models.eg3d.discriminator import Discriminator, DiscriminatorConfig
from podia.models.eg3d.generator import Generator, GeneratorConfig, UpsamplerConfig
from podia.models.mini.generators import GENERATOR
from podia.models.mini.photos import KIND_NAMES, photograph
from podia.models.radiance import Generator3D, Rendering
from podia.models.seeding import seeded
from podia.models.volume import Volume, render_rays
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
    "evaluate.count": 8,
    "evaluate.probe": 4,
    "evaluate.shapes": 1,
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


class Balls(Generator3D):
    """A generator of known shape: a union of balls, or any density, red where x > 0 and green where y > 0."""

    def __init__(self, *balls, density=None):
        super().__init__()
        self.config, self.unused = GENERATOR, torch.nn.Parameter(torch.zeros(1))
        self.density = density or (
            lambda points: (
                10 + 4000 * torch.stack([r - (points - torch.tensor(c)).norm(dim=-1) for c, r in balls]).amax(0)
            )
        )

    def styles(self, z, condition=None, truncation=1.0):
        return z[:, None]

    def field(self, ws):
        return self

    def view(self, field, ws, cameras):
        def radiance(points):
            return self.density(points), torch.cat([points[..., :2] > 0, points[..., :1] > 9], -1).float().mT

        colour, opacity, depth = render_rays(radiance, *rays(cameras, 64), Volume(limits=(2.3, 3.1)))
        opacity, depth = opacity.view(-1, 1, 64, 64), depth.view(-1, 1, 64, 64)
        image = 2 * (colour.view(-1, 3, 64, 64) + 1 - opacity) - 1
        return Rendering(image, image, image, opacity, depth)


def true_heads(kind, count, yaw=None):
    """Images and yaws of individuals that no model was trained on."""
    with seeded("tests", kind):
        yaw = 70 * torch.rand(count) - 35 if yaw is None else torch.full([count], yaw)
        photos = photograph(torch.full([count], KIND_NAMES.index(kind)), torch.randn(count, 6), yaw, torch.zeros(count))
    return photos.images(torch.arange(count)), yaw


@contextmanager
def browser_page():
    """Yields a page, the addresses that it asks a network for, and its errors."""
    with sync_playwright() as playwright:
        options = ["--disable-background-networking", "--disable-component-update", "--enable-unsafe-swiftshader"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options).new_page()
        requests, errors = [], []
        page.on("request", lambda sent: sent.url.startswith(("file:", "data:", "blob:")) or requests.append(sent.url))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", errors.append)
        yield page, requests, errors
