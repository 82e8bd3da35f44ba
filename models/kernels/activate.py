"""Everything between two of StyleGAN2's convolutions in one pass over memory, and one more for all its gradients."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from podia.models.kernels.tiles import channels_last, own_tile, tile_grid, tile_shape

BACKWARD_TILE = 1024
BACKWARD_STEPS = 32  # tiles summed in registers between atomic additions


def activate(
    x: Tensor,
    bias: Tensor,
    clamp: float | None,
    gain: float = 1.0,
    scale: Tensor | None = None,
    noise: tuple[Tensor, Tensor] | None = None,
    styles: tuple[Tensor, ...] = (),
) -> tuple[Tensor, ...]:
    pattern, strength = noise or (None, None)
    if pattern is not None:
        pattern = pattern.expand(len(x), 1, *x.shape[2:]).contiguous()
    first, second = (*(style.contiguous() for style in styles), None, None)[:2]
    outputs: tuple[Tensor, ...] = _Activate.apply(
        channels_last(x), scale, bias, strength, first, second, pattern, clamp or float("inf"), gain
    )
    return outputs


class _Activate(torch.autograd.Function):
    """Keeps only its output, which the next convolution keeps anyway, and works the input out from that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        *terms, clamp, gain = arguments
        y, y2 = torch.empty_like(x), None if terms[4] is None else torch.empty_like(x)
        shape = tile_shape(x.shape[1])
        _forward[tile_grid(x, shape)](x, y, y2, *terms, clamp, gain, x.shape[2] * x.shape[3], x.shape[1], **shape)
        ctx.save_for_backward(y, *terms)
        ctx.limits = clamp, gain
        return (y,) if y2 is None else (y, y2)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        y, *terms = ctx.saved_tensors
        if torch.is_grad_enabled():  # R1 differentiates this again
            assert sum(term is not None for term in terms) == 1, "only a plain activation has a second derivative"
            dx = _Slope.apply(upstream[0], y.detach(), ctx.limits)
            return dx, None, dx.sum((0, 2, 3)), *[None] * 6
        wanted = zip(terms[:5], ctx.needs_input_grad[1:], strict=False)
        gradients = [torch.zeros_like(term) if needed else None for term, needed in wanted]
        return _differentiate(upstream, y, terms, gradients, ctx.limits), *gradients, None, None, None


class _Slope(torch.autograd.Function):
    """A gradient times the activation's slope, which is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, dy: Tensor, y: Tensor, limits: tuple[float, float]) -> Tensor:
        ctx.save_for_backward(y)
        ctx.limits = limits
        return _differentiate((dy,), y, [None] * 6, [None] * 5, limits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Slope.apply(gradient, *ctx.saved_tensors, ctx.limits), None, None


def _differentiate(
    upstream: tuple[Tensor, ...], y: Tensor, terms: list[Any], gradients: list[Any], limits: tuple[float, float]
) -> Tensor:
    dy, dy2 = (*map(channels_last, upstream), None)[:2]
    dx, shape, (clamp, gain) = torch.empty_like(y), tile_shape(y.shape[1], BACKWARD_TILE), limits
    reached = clamp * (1 - 2 * torch.finfo(y.dtype).eps)  # a clamped value comes back rounded
    pixels = y.shape[2] * y.shape[3]
    steps = max(1, min(BACKWARD_STEPS, pixels // (16 * shape["PIXELS"])))
    _backward[tile_grid(y, shape, steps)](
        dy, dy2, y, dx, *terms, *gradients, reached, gain, pixels, y.shape[1], steps, **shape
    )
    return dx


@triton.jit
def _per_channel(pointer: tl.tensor, offset: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """A factor [1, CHANNELS], or ones if there is none. Never quite zero, so that it can be divided out."""
    factor = tl.full(channel.shape, 1.0, tl.float32)
    if pointer is not None:
        factor = tl.load(pointer + offset + channel, channel < channels, 1.0)
    return tl.where(tl.abs(factor) < 1e-20, 1e-20, factor)


@triton.jit
def _forward(
    x: tl.tensor, y: tl.tensor, y2: tl.tensor,
    scale: tl.tensor, bias: tl.tensor, strength: tl.tensor, style: tl.tensor, style2: tl.tensor, noise: tl.tensor,
    clamp: tl.tensor, gain: tl.tensor, pixels: tl.tensor, channels: tl.tensor,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    image, run, channel = own_tile(channels, CHANNELS)
    pixel = run * PIXELS + tl.arange(0, PIXELS)[:, None]
    at, inside = (image * pixels + pixel) * channels + channel, (pixel < pixels) & (channel < channels)
    z = tl.load(x + at, inside).to(tl.float32) * _per_channel(scale, image * channels, channel, channels)
    z += tl.load(bias + channel, channel < channels)
    if noise is not None:
        z += tl.load(strength) * tl.load(noise + image * pixels + pixel, pixel < pixels)
    a = z * tl.where(z > 0, 2**0.5, 0.2 * 2**0.5)
    a = gain * tl.where(a > clamp, clamp, tl.where(a < -clamp, -clamp, a))  # NaN passes, so divergence shows
    tl.store(y + at, a * _per_channel(style, image * channels, channel, channels), inside)
    if y2 is not None:
        tl.store(y2 + at, a * _per_channel(style2, image * channels, channel, channels), inside)


@triton.jit
def _backward(
    dy: tl.tensor, dy2: tl.tensor, y: tl.tensor, dx: tl.tensor,
    scale: tl.tensor, bias: tl.tensor, strength: tl.tensor, style: tl.tensor, style2: tl.tensor, noise: tl.tensor,
    d_scale: tl.tensor, d_bias: tl.tensor, d_strength: tl.tensor, d_style: tl.tensor, d_style2: tl.tensor,
    clamp: tl.tensor, gain: tl.tensor, pixels: tl.tensor, channels: tl.tensor, steps: tl.tensor,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    image, run, channel = own_tile(channels, CHANNELS)
    row, real = image * channels, channel < channels
    demodulation = _per_channel(scale, row, channel, channels)
    first = gain * _per_channel(style, row, channel, channels)
    second = gain * _per_channel(style2, row, channel, channels)
    undo = 1 / first
    zeros = tl.zeros((PIXELS, CHANNELS), tl.float32)
    of_z, of_bias, of_noise, of_first, of_second = zeros, zeros, zeros, zeros, zeros
    for step in range(steps):
        pixel = (run * steps + step) * PIXELS + tl.arange(0, PIXELS)[:, None]
        at, inside = (image * pixels + pixel) * channels + channel, (pixel < pixels) & real
        a = tl.load(y + at, inside, 0.0).to(tl.float32) * undo
        upstream = tl.load(dy + at, inside, 0.0).to(tl.float32)
        of_first += upstream * a
        da = upstream * first
        if dy2 is not None:
            upstream = tl.load(dy2 + at, inside, 0.0).to(tl.float32)
            of_second += upstream * a
            da += upstream * second
        da = tl.where(tl.abs(a) < clamp, da, 0.0)
        dz = da * tl.where(a > 0, 2**0.5, 0.2 * 2**0.5)
        tl.store(dx + at, dz * demodulation, inside)
        of_z += da * a  # equals dz z, because the activation is linear on each side of zero
        of_bias += dz
        if noise is not None:
            of_noise += dz * tl.load(noise + image * pixels + pixel, pixel < pixels, 0.0)

    if d_scale is not None:
        of_z -= of_bias * tl.load(bias + channel, real, 0.0)
        if noise is not None:
            of_z -= of_noise * tl.load(strength)
        _add_up(d_scale, row + channel, of_z / demodulation, real)
    _add_up(d_bias, channel, of_bias, real)
    _add_up(d_style, row + channel, gain * of_first, real)
    _add_up(d_style2, row + channel, gain * of_second, real)
    if d_strength is not None:
        tl.atomic_add(d_strength, tl.sum(of_noise), sem="relaxed")


@triton.jit
def _add_up(total: tl.tensor, at: tl.tensor, values: tl.tensor, real: tl.tensor) -> None:
    if total is not None:
        tl.atomic_add(total + at, tl.sum(values, 0, keep_dims=True), real, sem="relaxed")
