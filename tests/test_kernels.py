"""Each Triton kernel against its twin: outputs, then gradients. On the GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import DEVICE, kernels_on, relative_error, tiny_networks
from torch import nn

from podia.models.diffusion import streamlined
from podia.models.eg3d import ops
from podia.models.eg3d.decode import NVIDIA_PLANES, DecoderWeights, decode, fold_planes
from podia.models.eg3d.losses import r1_penalty
from podia.models.volume import blend

pytest.importorskip("triton")
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter has no bfloat16
precisions = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (HALF, 1.5e-2)])


@pytest.fixture(autouse=True)
def _exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def check(function, inputs, tolerance, dtype=torch.float32, gradients=True):
    """The kernel gets the inputs as they are, and the twin gets them in float32."""
    results = []
    for use_kernels in (True, False):
        leaves = [(x if use_kernels else x.float()).detach().requires_grad_(gradients) for x in inputs]
        with kernels_on(use_kernels):
            with torch.autocast(DEVICE.type, HALF, enabled=use_kernels and dtype == HALF):
                outputs = [y for y in function(*leaves) if y.numel()]
            torch.manual_seed(1)
            total = sum((y * random(*y.shape)).sum() for y in outputs)
            results.append([*outputs, *(torch.autograd.grad(total, leaves) if gradients else ())])
    for index, (actual, expected) in enumerate(zip(*results, strict=True)):
        assert actual.shape == expected.shape
        assert relative_error(actual, expected) < tolerance * (10 if actual.numel() == 1 else 1), index


@precisions
@pytest.mark.parametrize(
    ("widths", "axes", "count", "colour"),
    [
        ((32, 64, 32), NVIDIA_PLANES, 300, True),
        ((32, 64, 32), NVIDIA_PLANES, 64, False),
        ((8, 16, 8), ("xy", "xz", "zy"), 77, True),
        ((5, 20, 3), ("yx", "xy", "xy"), 2, True),
    ],
)
def test_decode(widths, axes, count, colour, dtype, tolerance):
    channels, hidden, features = widths
    points = (2.4 * torch.rand(2, count, 3) - 1.2).to(DEVICE)  # some lie outside the planes
    weights = [random(*shape) / 3 for shape in ((hidden, channels), (hidden,), (1 + features, hidden), (1 + features,))]

    def field(planes, *weights):
        return decode(points, fold_planes(planes, axes), DecoderWeights(*weights), colour)

    check(field, [3 * random(2, 3 * channels, 11, 11), *weights], tolerance, dtype)


@precisions
@pytest.mark.parametrize(("channels", "samples"), [(32, 48), (3, 7)])
def test_blend(channels, samples, dtype, tolerance):
    inputs = [random(2, channels, 5, samples, dtype=dtype), random(2, 5, samples)]
    check(lambda *inputs: [blend(*inputs)], inputs, tolerance)


@precisions
@pytest.mark.parametrize(
    ("channels", "size", "readers", "clamp"), [(48, 9, 2, None), (256, 5, 1, 30.0), (3, 40, 1, None)]
)
def test_a_styled_activation(channels, size, readers, clamp, dtype, tolerance):
    pattern, styles = random(2, 1, size, size), [random(2, channels) for _ in range(readers)]
    if dtype != torch.float16:  # which lacks the range, and which podia does not use
        styles[0][0, 0] = 0  # the backward pass divides by it
    x = random(2, channels, size, size, dtype=dtype)
    x[:, :, 0] *= 1 if clamp is None else 1000

    def layer(x, bias, scale, strength, *styles):
        return ops.activate(x, bias, clamp, scale=scale, noise=(pattern, strength), styles=styles)

    check(layer, [x, random(channels), random(2, channels).abs() + 0.1, random(), *styles], tolerance)


@precisions
def test_a_plain_activation(dtype, tolerance):
    x = random(3, 16, 7, 7, dtype=dtype)
    x[:, :, 0] *= 1000
    check(lambda x, bias: ops.activate(x, bias, 30.0, gain=0.7), [x, random(16)], tolerance)


def test_an_activation_does_not_hide_nan():
    with kernels_on(True):
        assert ops.activate(random(1, 4, 2, 2) * torch.nan, random(4), 256.0)[0].isnan().all()


@precisions
@pytest.mark.parametrize(("padding", "up", "down"), [(1, 1, 1), (2, 1, 1), (1, 1, 2), (2, 2, 1)])
@pytest.mark.parametrize(("channels", "size"), [(96, 6), (3, 36)])
def test_the_binomial_filter(channels, size, padding, up, down, dtype, tolerance):
    check(lambda x: [ops.smooth(x, padding, 4.0, up, down)], [random(2, channels, size, size, dtype=dtype)], tolerance)


@precisions
@pytest.mark.parametrize(("channels", "groups", "size"), [(320, 32, 6), (24, 8, 35)])
def test_what_samplers_use(channels, groups, size, dtype, tolerance):
    norms = nn.GroupNorm(groups, channels, device=DEVICE), nn.LayerNorm(channels, device=DEVICE)
    for norm in norms:
        norm.load_state_dict({"weight": random(channels), "bias": random(channels)})

    def blocks(x, other, shift):
        tokens = [y.movedim(1, -1)[:, :2] for y in (x, other)]
        return (
            streamlined.group_norm(x, norms[0], silu=False),
            streamlined.group_norm(x, norms[0], silu=True, shift=shift),
            streamlined.group_norm(x, norms[0], silu=True, shift=shift[:1]),
            streamlined.add_with_bias(x, other, shift[0]),
            *streamlined.add_and_norm(*tokens, norms[1]),
            *streamlined.add_and_norm(tokens[0], None, norms[1]),
        )

    images = [random(2, channels, size, size, dtype=dtype) + 2 for _ in range(2)]
    with torch.no_grad():
        check(blocks, [*images, random(2, channels, dtype=dtype)], tolerance, gradients=False)


@pytest.mark.parametrize(("inputs", "outputs"), [(320, 256), (48, 80)])
def test_a_gated_linear_layer(inputs, outputs):
    layer = nn.Linear(inputs, 2 * outputs, device=DEVICE, dtype=HALF).requires_grad_(False)
    check(
        lambda x: [streamlined.gated_linear(x, layer.to(x.dtype))],
        [random(3, 50, inputs, dtype=HALF)],
        1e-2,
        gradients=False,
    )


def test_whole_networks_with_r1():
    generator, discriminator = (network.to(DEVICE) for network in tiny_networks())
    z, cameras, noise = random(1, 8), generator.config.rig.cameras(20).to(DEVICE), generator.draw_noise(1)
    results = []
    for use_kernels in (True, False):
        with kernels_on(use_kernels):
            fake = generator(generator.styles(z), cameras, noise)
            real = tuple(image.detach().requires_grad_() for image in (fake.image, fake.raw))
            losses = discriminator(fake.image, fake.raw, cameras), r1_penalty(discriminator(*real, cameras), real)
            for loss, network in zip(losses, (generator, discriminator), strict=True):
                gradients = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
                results.append(torch.cat([gradient.flatten() for gradient in gradients]))
    assert relative_error(results[0], results[2]) < 1e-3
    assert relative_error(results[1], results[3]) < 1e-3


@pytest.mark.parametrize("capability", [86, 90])
def test_every_kernel_compiles_and_fits_a_consumer_card(capability):
    """The interpreter accepts code that the compiler does not."""
    script, environment = Path(__file__).with_name("compile_kernels.py"), os.environ | {"TRITON_INTERPRET": "0"}
    launches, shared = subprocess.check_output([sys.executable, script, str(capability)], env=environment).split()
    assert int(launches) == 15 and int(shared) <= 99 * 1024
