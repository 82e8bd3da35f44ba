"""Channels-last group normalisation, with the shift before it and the SiLU after it. Two passes each way.

Sums go through partial results rather than atomic additions, so a sample comes out the same every time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from podia.models.kernels.tiles import channels_last, own_tile, tile_grid, tile_shape

SUMMED_TILES = 16
WRITTEN_TILES = 4


def group_norm(x: Tensor, norm: nn.GroupNorm, silu: bool, shift: Tensor | None = None) -> Tensor:
    shift = None if shift is None else shift.expand(len(x), -1)
    normal: Tensor = _GroupNorm.apply(channels_last(x), norm.weight, norm.bias, shift, norm.num_groups, norm.eps, silu)
    return normal


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, shift: Tensor | None, *settings: Any) -> Tensor:
        moments = _channel_sums(x, None, None, weight, bias, shift, settings).sum((1, 4))
        ctx.save_for_backward(x, moments, weight, bias, shift)
        ctx.settings = settings
        return _written(x, None, moments, None, weight, bias, shift, settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, moments, weight, bias, shift), dy = ctx.saved_tensors, channels_last(dy)
        sums = _channel_sums(x, dy, moments, weight, bias, shift, ctx.settings).sum(1)
        d_moments = (sums * weight.view(sums.shape[2:])).sum(3)
        dx = _written(x, dy, moments, d_moments, weight, bias, shift, ctx.settings)
        d_bias, d_weight = sums.sum(0).flatten(1).to(weight.dtype)
        return dx, d_weight, d_bias, None if shift is None else dx.sum((2, 3)), None, None, None


def _sizes(x: Tensor, shift: Tensor | None) -> tuple[int, int, int]:
    return 0 if shift is None else shift.stride(0), x.shape[2] * x.shape[3], x.shape[1]


def _channel_sums(x: Tensor, dy: Tensor | None, moments: Tensor | None, *rest: Any) -> Tensor:
    """[N, run, 2, group, member]: of x and its square or, given `dy`, the gradients of the bias and the weight."""
    (*terms, settings), shape = rest, tile_shape(x.shape[1])
    runs, groups = triton.cdiv(x.shape[2] * x.shape[3], shape["PIXELS"] * SUMMED_TILES), settings[0]
    sums = x.new_empty(len(x), runs, 2, groups, x.shape[1] // groups, dtype=torch.float32)
    arguments = (*terms, *_sizes(x, terms[2]), *settings, SUMMED_TILES)
    _sum[tile_grid(x, shape, SUMMED_TILES)](x, dy, sums, runs, moments, *arguments, **shape)
    return sums


def _written(x: Tensor, dy: Tensor | None, moments: Tensor, d_moments: Tensor | None, *rest: Any) -> Tensor:
    """The output or, given `dy`, the gradient of x."""
    (*terms, settings), shape, result = rest, tile_shape(x.shape[1]), torch.empty_like(x)
    arguments = (*terms, *_sizes(x, terms[2]), *settings, WRITTEN_TILES)
    _write[tile_grid(x, shape, WRITTEN_TILES)](x, dy, result, d_moments, moments, *arguments, **shape)
    return result


@triton.jit
def _group_means(
    sums: tl.tensor, image: tl.tensor, channel: tl.tensor, pixels: tl.tensor, channels: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    """From [N, 2, group], the two means that belong to each channel."""
    members = channels // groups
    sums += image * 2 * groups + channel // members
    first, second = tl.load(sums, channel < channels, 0.0), tl.load(sums + groups, channel < channels, 0.0)
    return first / (pixels * members), second / (pixels * members)


@triton.jit
def _per_channel(values: tl.tensor, offset: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    loaded = tl.zeros(channel.shape, tl.float32)
    if values is not None:
        loaded += tl.load(values + offset + channel, channel < channels, 0.0)
    return loaded


@triton.jit
def _before_silu(dy: tl.tensor, z: tl.tensor, SILU: tl.constexpr) -> tl.tensor:
    opening = tl.sigmoid(z)
    return dy * (opening * (1 + z * (1 - opening))) if SILU else dy.to(tl.float32)


@triton.jit(do_not_specialize=["runs"])
def _sum(
    x: tl.tensor, dy: tl.tensor, sums: tl.tensor, runs: tl.tensor,
    moments: tl.tensor, weight: tl.tensor, bias: tl.tensor, shift: tl.tensor,
    shift_stride: tl.tensor, pixels: tl.tensor, channels: tl.tensor, groups: tl.tensor, eps: tl.tensor,
    SILU: tl.constexpr, STEPS: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    image, run, channel = own_tile(channels, CHANNELS)
    offset = _per_channel(shift, image * shift_stride, channel, channels)
    if dy is not None:
        mean, square = _group_means(moments, image, channel, pixels, channels, groups)
        scale = tl.rsqrt(tl.maximum(square - mean * mean, 0.0) + eps)
        gamma, beta = _per_channel(weight, 0, channel, channels), _per_channel(bias, 0, channel, channels)
    first, second = tl.zeros((PIXELS, CHANNELS), tl.float32), tl.zeros((PIXELS, CHANNELS), tl.float32)
    for step in tl.range(STEPS, loop_unroll_factor=4):
        pixel = (run * STEPS + step) * PIXELS + tl.arange(0, PIXELS)[:, None]
        at, inside = (image * pixels + pixel) * channels + channel, (pixel < pixels) & (channel < channels)
        value = tl.where(inside, tl.load(x + at, inside) + offset, 0.0)
        term = value
        if dy is not None:
            value = (value - mean) * scale
            term = _before_silu(tl.load(dy + at, inside, 0.0), value * gamma + beta, SILU)
        first += term
        second += term * value
    sums += (image * runs + run) * 2 * channels + channel
    tl.store(sums, tl.sum(first, 0, keep_dims=True), channel < channels)
    tl.store(sums + channels, tl.sum(second, 0, keep_dims=True), channel < channels)


@triton.jit
def _write(
    x: tl.tensor, dy: tl.tensor, result: tl.tensor, d_moments: tl.tensor,
    moments: tl.tensor, weight: tl.tensor, bias: tl.tensor, shift: tl.tensor,
    shift_stride: tl.tensor, pixels: tl.tensor, channels: tl.tensor, groups: tl.tensor, eps: tl.tensor,
    SILU: tl.constexpr, STEPS: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    image, run, channel = own_tile(channels, CHANNELS)
    mean, square = _group_means(moments, image, channel, pixels, channels, groups)
    scale = tl.rsqrt(tl.maximum(square - mean * mean, 0.0) + eps)
    offset = scale * (_per_channel(shift, image * shift_stride, channel, channels) - mean)
    gamma, beta = _per_channel(weight, 0, channel, channels), _per_channel(bias, 0, channel, channels)
    if dy is not None:
        d_mean, d_scale = _group_means(d_moments, image, channel, pixels, channels, groups)
    for step in tl.static_range(STEPS):
        pixel = (run * STEPS + step) * PIXELS + tl.arange(0, PIXELS)[:, None]
        at, inside = (image * pixels + pixel) * channels + channel, (pixel < pixels) & (channel < channels)
        value = tl.load(x + at, inside, 0.0)
        z = value * (scale * gamma) + (offset * gamma + beta)
        if dy is None:
            tl.store(result + at, z * tl.sigmoid(z) if SILU else z, inside)
        else:
            dz = _before_silu(tl.load(dy + at, inside, 0.0), z, SILU)
            tl.store(result + at, scale * (gamma * dz - d_mean - (value * scale + offset) * d_scale), inside)
