"""The operations under StyleGAN2's layers, with derivatives that keep R1 as fast as any other loss."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d, leaky_relu
from torch.nn.grad import conv2d_weight

from podia.models.kernels import twin_of


def limit(x: Tensor, clamp: float | None) -> Tensor:
    return x if clamp is None else x.clamp(-clamp, clamp)


@twin_of("activate")
def activate(
    x: Tensor,
    bias: Tensor,
    clamp: float | None,
    gain: float = 1.0,
    scale: Tensor | None = None,
    noise: tuple[Tensor, Tensor] | None = None,
    styles: tuple[Tensor, ...] = (),
) -> tuple[Tensor, ...]:
    """From one convolution's output [N, C, H, W] to the input of those that read it.

    `scale` [N, C] demodulates, and `noise` is a pattern and its strength. There is one result for each of up to two
    `styles` [N, C], modulated by it, or else a plain one.
    """
    z = x + bias[:, None, None] if scale is None else torch.addcmul(bias[:, None, None], x, scale[:, :, None, None])
    if noise:
        z += noise[0] * noise[1]
    z = limit(leaky_relu(z, 0.2, inplace=True), clamp and clamp / math.sqrt(2))
    factors: list[Tensor | float] = [style[:, :, None, None] for style in styles]
    return tuple((z * (math.sqrt(2) * gain * factor)).to(x.dtype) for factor in factors or [1.0])


@twin_of("binomial")
def binomial(x: Tensor, padding: int, gain: float, up: int, down: int) -> Tensor:
    """Puts `up` - 1 zeros between pixels, pads, filters with [1, 3, 3, 1] each way and keeps every `down`th pixel."""
    taps = 4 - (2 * torch.arange(4, device=x.device, dtype=x.dtype) - 3).abs()
    kernel = (taps.outer(taps) * (gain / 64)).repeat(x.shape[1], 1, 1, 1)
    if up > 1:
        return conv_transpose2d(x, kernel, stride=up, padding=3 - padding, groups=x.shape[1])
    return conv2d(x, kernel, stride=down, padding=padding, groups=x.shape[1])


class _Smooth(torch.autograd.Function):
    """The filter is its own adjoint, so any derivative is one more filter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, padding: int, gain: float, up: int, down: int) -> Tensor:
        ctx.adjoint = 3 - padding, gain, down, up
        return binomial(x, padding, gain, up, down)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return smooth(gradient, *ctx.adjoint), None, None, None, None


def smooth(x: Tensor, padding: int, gain: float = 1.0, up: int = 1, down: int = 1) -> Tensor:
    smoothed: Tensor = _Smooth.apply(x, padding, gain, up, down)
    return smoothed


class _Convolve(torch.autograd.Function):
    """torch differentiates a convolution twice by using whole images as filters, which is very slow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.geometry = stride, padding
        return conv2d(x, weight, None, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx = conv_transpose2d(gradient, weight, None, *ctx.geometry) if ctx.needs_input_grad[0] else None
        dw = None if x is None else conv2d_weight(x, weight.shape, gradient, *ctx.geometry)
        return dx, dw, None, None


def convolve(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    convolved: Tensor = _Convolve.apply(x, weight.to(x.dtype), stride, padding)
    return convolved
