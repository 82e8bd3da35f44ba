"""EG3D against the original implementation's outputs; see data/eg3d/README.md."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from helpers import DEVICE, relative_error
from reference import FULL, SMALL, augmentation, document, networks, pattern, values
from torch.utils._python_dispatch import TorchDispatchMode

from podia.models.cameras import Rig, focal_from_fov, mirror
from podia.models.devices import place
from podia.models.eg3d.finetune import STYLE_AVERAGE_RATE
from podia.models.eg3d.generator import Generator, GeneratorConfig
from podia.models.eg3d.losses import Distortion, density_roughness, looks_fake, looks_real, r1_penalty
from podia.models.files import Snapshot


def close(actual, expected, tolerance):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("case", SMALL + FULL)
def test_forward(case, tmp_path):
    expected = values(case)
    generator, discriminator = networks(case, tmp_path)
    ws, cameras = expected["ws"], expected["c_render"]

    def cropped(name, full):
        index = expected.get(f"{name}.index", slice(None))
        return full[..., index, :][..., index]

    close(generator.latents([0, 1]), expected["z"], 0)
    close(generator.styles(expected["z"], expected["c_cond"])[:, 0], expected["w_untruncated"], 1e-4)
    close(generator.styles(expected["z"], expected["c_cond"], truncation=0.7, cutoff=8), ws, 1e-4)
    close(cropped("planes", generator.backbone.synthesis(ws)), expected["planes"], 1e-4)

    density, colour = generator.field(ws)(expected["points"])
    close(density, expected["sigma"][..., 0], 1e-2)
    close(1.002 * colour.transpose(1, 2) - 0.001, expected["colour"], 1e-4)

    rendering = generator(ws, cameras)
    for name, field in {"features": "features", "opacity": "opacity", "image_raw": "raw", "image": "image"}.items():
        close(cropped(name, getattr(rendering, field)), expected[name], 1e-3)
    solid = cropped("depth", rendering.opacity) > 0.05
    close(cropped("depth", rendering.depth)[solid], expected["depth"][solid], 1e-3)
    close(rendering.image.mean((2, 3)), expected["image_mean"], 1e-3)
    close(rendering.image.square().mean((2, 3)).sqrt(), expected["image_rms"], 1e-3)

    close(discriminator(rendering.image, rendering.raw, cameras), expected["logits_generated"][:, 0], 1e-4)
    batch, size = len(expected["d.c"]), rendering.image.shape[-1]
    close(
        discriminator(pattern(11, batch, size), pattern(12, batch, 64), expected["d.c"]),
        expected["d.logits"][:, 0],
        1e-4,
    )


class WideSums(TorchDispatchMode):
    """Multiplies as tensor cores do: bfloat16 in and out, float32 between. Some CPUs take minutes otherwise."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        operation, name = partial(operation, **options or {}), operation.overloadpacket.__name__
        if name not in ("convolution", "mm", "bmm", "addmm", "baddbmm") or not arguments[0].is_cpu:
            return operation(*arguments)
        return operation(*(x.float() if torch.is_tensor(x) else x for x in arguments)).to(arguments[0].dtype)


@pytest.mark.parametrize("case", SMALL + FULL)
def test_mixed_precision_renders_within_40_db(case, tmp_path):
    """On the CPU the kernels' twins stand in, under its own autocast."""
    expected, generator = values(case), place(networks(case, tmp_path)[0], DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16), WideSums():
        image = generator(expected["ws"].to(DEVICE), expected["c_render"]).image.cpu()
    index = expected.get("image.index", slice(None))
    error = image[..., index, :][..., index].clamp(-1, 1) - expected["image"].clamp(-1, 1)
    print(f"{case}: {(decibels := 10 * math.log10(4 / error.square().mean())):.1f} dB")
    assert 40 < decibels < 80


def test_third_plane_layout_and_density_grid(tmp_path):
    expected = values("small-shapenet")
    generator, _ = networks("small-shapenet", tmp_path)
    other_layout = Snapshot(tmp_path / "model.pkl").generator(plane_axes=("xy", "yz", "zx"))
    close(other_layout.field(expected["ws"]).density(expected["points"]), expected["xy_yz_zx.sigma"][..., 0], 1e-2)

    # The original samples a slightly sheared grid, reverses x and blanks a border. Our meshes do none of that.
    volume = generator.field(expected["ws"][:1]).density(expected["grid.points"]).view(16, 16, 16).flip(0)
    close(volume[1:-1, 1:-1, 1:-1], expected["grid.volume"][1:-1, 1:-1, 1:-1], 1e-2)


@pytest.mark.parametrize("case", ["small-fixed-planes", "small-fixed-planes-ada", *FULL])
def test_losses_and_gradients(case, tmp_path):
    expected = values(f"train-{case}")
    generator, discriminator = networks(case.removesuffix("-ada"), tmp_path)
    small, z, cameras, real_cameras = "small" in case, expected["z"], expected["gen_c"], expected["real_c"]
    size = 32 if small else 64
    generator.config = generator.config.model_copy(update={"render_resolution": size})
    real = pattern(21, len(z), discriminator.config.resolution)
    distortion = (
        Distortion(1.5, augmentation([document("ada")["train_params"]] * len(z))) if "ada" in case else Distortion()
    )

    def check(phase, network, loss, **outputs):
        for name, output in (outputs | {"loss": loss}).items():
            assert relative_error(output, expected[f"{phase}.{name}"]) < 3e-4, (phase, name)
        network.zero_grad()
        loss.backward()
        tolerance = 5e-3 if small else 1e-2 if phase.endswith("main") else 3e-2
        keys = [key for key in expected if key.startswith(f"{phase}.grad")]
        assert keys
        for key in keys:
            _, kind, name = key.split(".", 2)
            gradient = network.get_parameter(name).grad.flatten()
            actual = gradient.norm() if kind == "gradnorm" else gradient[:: (len(gradient) // 256) | 1]
            assert relative_error(actual, expected[key]) < tolerance, key

    generator.requires_grad_()
    ws = generator.styles(z, torch.where(expected["swap"][:, None] > 0, cameras.roll(1, 0), cameras))
    fake = generator(ws, cameras)
    logits = discriminator(*distortion.of_fake(fake.image, fake.raw), cameras)
    check("Gmain", generator, looks_real(logits), logits_fake=logits)

    if "Greg.loss" in expected:
        random = np.random.RandomState(22)
        uniform = torch.from_numpy(random.uniform(0, 1, (len(z), 1000, 3))).float()
        nudges = torch.from_numpy(random.standard_normal((len(z), 1000, 3))).float()
        field = generator.field(generator.styles(z, cameras.roll(1, 0)))
        check("Greg", generator, 0.25 * density_roughness(field, 2 * uniform - 1, nudges))

    discriminator.requires_grad_()
    fake_logits = discriminator(*distortion.of_fake(fake.image.detach(), fake.raw.detach()), cameras)
    real_logits = discriminator(*distortion.of_real(real, size), real_cameras)
    average = generator.backbone.mapping.w_avg.lerp(ws[:, 0].mean(0), STYLE_AVERAGE_RATE)
    loss = looks_fake(fake_logits) + looks_real(real_logits)
    check("Dmain", discriminator, loss, logits_fake=fake_logits, logits_real=real_logits, w_avg_after=average)

    inputs = tuple(image.detach().requires_grad_() for image in distortion.of_real(real, size))
    penalty = r1_penalty(discriminator(*inputs, real_cameras), inputs)
    check("Dreg", discriminator, 5 / 2 * penalty.mean(), r1_penalty=penalty)


@pytest.mark.parametrize("case", document("ada")["cases"])
def test_augmentation(case):
    recipe, expected = document("ada")["cases"][case], values("ada")
    close(augmentation(recipe["params"])(expected[recipe["input"]]), expected[case], 3e-4)


@pytest.mark.parametrize("case", document("cameras")["look_at"])
def test_look_at(case):
    yaw, pitch = math.degrees(case["h"]) - 90, math.degrees(math.asin(1 - 2 * case["v"] / math.pi))
    camera = Rig(radius=case["radius"], pivot=case["pivot"]).cameras(yaw, pitch)
    close(camera[0, :16], torch.tensor(case["cam2world"]), 1e-5)
    close(mirror(camera)[0, :16], torch.tensor(case["mirrored"]), 1e-5)


def test_focal_lengths_and_seeds():
    for case in document("cameras")["fov"]:
        assert focal_from_fov(case["degrees"]) == pytest.approx(case["focal"], abs=1e-5)
    generator = Generator(GeneratorConfig(widths=(8,)))
    for case in document("cameras")["seeds"]:
        assert generator.latents([case["seed"]])[0, :4].tolist() == pytest.approx(case["z_first4"], abs=1e-6)
