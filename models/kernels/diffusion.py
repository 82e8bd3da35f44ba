"""What lies between the UNet's and the VAE's matrix products, each in as few passes as it can be. No gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from podia.models.kernels.tiles import channels_last, own_tile, tile_grid, tile_shape

MOMENT_STEPS = 16
GATED = {"ROWS": 128, "COLUMNS": 64, "DEPTH": 64, "num_warps": 4, "num_stages": 3}


def group_norm(x: Tensor, norm: nn.GroupNorm, silu: bool, shift: Tensor | None = None) -> Tensor:
    x, (batch, channels, height, width), groups = channels_last(x), x.shape, norm.num_groups
    shift = None if shift is None else shift.expand(batch, -1)
    shape, sizes = tile_shape(channels), (0 if shift is None else shift.stride(0), height * width, channels)
    runs = triton.cdiv(height * width, shape["PIXELS"] * MOMENT_STEPS)
    partial = x.new_empty(batch, runs, 2, groups, channels // groups, dtype=torch.float32)
    _moments[tile_grid(x, shape, MOMENT_STEPS)](x, partial, shift, *sizes, runs, MOMENT_STEPS, **shape)
    y, moments = torch.empty_like(x), partial.sum((1, 4))
    _normalise[tile_grid(x, shape, 4)](
        x, y, moments, norm.weight, norm.bias, shift, *sizes, groups, norm.eps, silu, 4, **shape
    )
    return y


def add_with_bias(x: Tensor, other: Tensor, bias: Tensor) -> Tensor:
    x, shape = channels_last(x), tile_shape(x.shape[1])
    y = torch.empty_like(x)
    _add[tile_grid(x, shape)](x, channels_last(other), bias, y, x.shape[2] * x.shape[3], x.shape[1], **shape)
    return y


def add_and_norm(x: Tensor, other: Tensor | None, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    x, other, width = x.contiguous(), None if other is None else other.contiguous(), x.shape[-1]
    total, normal = x if other is None else torch.empty_like(x), torch.empty_like(x)
    warps = min(8, triton.next_power_of_2(triton.cdiv(width, 1024)))
    _layer_norm[(x.numel() // width,)](
        x, other, norm.weight, norm.bias, total, normal, norm.eps, width, num_warps=warps
    )
    return total, normal


def gated_linear(x: Tensor, layer: nn.Linear) -> Tensor:
    rows, (outputs, inputs) = x[..., 0].numel(), layer.weight.shape
    y = x.new_empty(*x.shape[:-1], outputs // 2)
    grid = triton.cdiv(rows, GATED["ROWS"]) * triton.cdiv(outputs // 2, GATED["COLUMNS"])
    _gated_linear[(grid,)](x.contiguous(), layer.weight, layer.bias, y, rows, inputs, outputs // 2, **GATED)
    return y


@triton.jit
def _shift(shift: tl.tensor, offset: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    values = tl.zeros(channel.shape, tl.float32)
    if shift is not None:
        values += tl.load(shift + offset + channel, channel < channels)
    return values


@triton.jit(do_not_specialize=["runs"])
def _moments(
    x: tl.tensor, partial: tl.tensor, shift: tl.tensor, shift_stride: tl.tensor, pixels: tl.tensor,
    channels: tl.tensor, runs: tl.tensor, STEPS: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums and sums of squares, for each channel and run of pixels."""
    image, run, channel = own_tile(channels, CHANNELS)
    offset = _shift(shift, image * shift_stride, channel, channels)
    first, second = tl.zeros((PIXELS, CHANNELS), tl.float32), tl.zeros((PIXELS, CHANNELS), tl.float32)
    for step in tl.range(STEPS, loop_unroll_factor=4):
        pixel = (run * STEPS + step) * PIXELS + tl.arange(0, PIXELS)[:, None]
        inside = (pixel < pixels) & (channel < channels)
        value = tl.where(inside, tl.load(x + (image * pixels + pixel) * channels + channel, inside) + offset, 0.0)
        first += value
        second += value * value
    partial += (image * runs + run) * 2 * channels + channel
    tl.store(partial, tl.sum(first, 0, keep_dims=True), channel < channels)
    tl.store(partial + channels, tl.sum(second, 0, keep_dims=True), channel < channels)


@triton.jit
def _normalise(
    x: tl.tensor, y: tl.tensor, moments: tl.tensor, weight: tl.tensor, bias: tl.tensor, shift: tl.tensor,
    shift_stride: tl.tensor, pixels: tl.tensor, channels: tl.tensor, groups: tl.tensor, eps: tl.tensor,
    SILU: tl.constexpr, STEPS: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    image, run, channel = own_tile(channels, CHANNELS)
    real, members = channel < channels, channels // groups
    moments += image * 2 * groups + channel // members
    mean = tl.load(moments, real, 0.0) / (pixels * members)
    variance = tl.maximum(tl.load(moments + groups, real, 0.0) / (pixels * members) - mean * mean, 0.0)
    scale = tl.load(weight + channel, real) * tl.rsqrt(variance + eps)
    offset = tl.load(bias + channel, real) + scale * (_shift(shift, image * shift_stride, channel, channels) - mean)
    for step in tl.static_range(STEPS):
        pixel = (run * STEPS + step) * PIXELS + tl.arange(0, PIXELS)[:, None]
        at, inside = (image * pixels + pixel) * channels + channel, (pixel < pixels) & real
        value = tl.load(x + at, inside, 0.0) * scale + offset
        tl.store(y + at, value * tl.sigmoid(value) if SILU else value, inside)


@triton.jit
def _add(
    x: tl.tensor, other: tl.tensor, bias: tl.tensor, y: tl.tensor, pixels: tl.tensor, channels: tl.tensor,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    image, run, channel = own_tile(channels, CHANNELS)
    pixel = run * PIXELS + tl.arange(0, PIXELS)[:, None]
    at, inside = (image * pixels + pixel) * channels + channel, (pixel < pixels) & (channel < channels)
    total = _shift(bias, 0, channel, channels) + tl.load(x + at, inside) + tl.load(other + at, inside)
    tl.store(y + at, total, inside)


@triton.jit
def _layer_norm(
    x: tl.tensor, other: tl.tensor, weight: tl.tensor, bias: tl.tensor, total: tl.tensor, normal: tl.tensor,
    eps: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, triton.next_power_of_2(WIDTH))
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + channel, channel < WIDTH
    value = tl.load(x + at, real, 0.0).to(tl.float32)
    if other is not None:
        value += tl.load(other + at, real, 0.0)
        tl.store(total + at, value, real)
    centred = tl.where(real, value - tl.sum(value) / WIDTH, 0.0)
    unit = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    tl.store(normal + at, unit * tl.load(weight + channel, real) + tl.load(bias + channel, real), real)


@triton.jit
def _gated_linear(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, rows: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Both halves of the product stay in registers, so only the gated result reaches memory."""
    blocks = tl.cdiv(OUTPUTS, COLUMNS)
    row = tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x += (row % rows).to(tl.int64) * INPUTS + tl.arange(0, DEPTH)[None, :]  # past an edge, read what is never stored
    weight += column % OUTPUTS * INPUTS + tl.arange(0, DEPTH)[:, None]
    value, opening = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        real = (tl.arange(0, DEPTH) < INPUTS - start) | (INPUTS % DEPTH == 0)
        tokens = tl.load(x + start, real[None, :], 0.0)
        value = tl.dot(tokens, tl.load(weight + start, real[:, None], 0.0), value)
        opening = tl.dot(tokens, tl.load(weight + start + OUTPUTS * INPUTS, real[:, None], 0.0), opening)
    value += tl.load(bias + column % OUTPUTS)
    opening += tl.load(bias + column % OUTPUTS + OUTPUTS)
    gated = value * (0.5 * opening * (1 + tl.erf(opening * 0.5**0.5)))
    tl.store(y + row.to(tl.int64) * OUTPUTS + column, gated, (row < rows) & (column < OUTPUTS))
