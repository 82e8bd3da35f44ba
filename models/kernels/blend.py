"""The weighted sum of colours along each ray, without the products ever reaching memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable


def blend(colour: Tensor, weights: Tensor) -> Tensor:
    blended: Tensor = _Blend.apply(colour.movedim(1, -1).contiguous(), weights.contiguous())
    return blended.movedim(-1, 1)


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, colour: Tensor, weights: Tensor) -> Tensor:
        """Colours [N, R, S, F] and weights [N, R, S] to [N, R, F]."""
        ctx.save_for_backward(colour, weights)
        batch, rays, samples, channels = colour.shape
        blended = weights.new_empty(batch, rays, channels)
        _forward[(batch * rays,)](colour, weights, blended, samples, channels, num_warps=1)
        return blended

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        colour, weights = ctx.saved_tensors
        batch, rays, samples, channels = colour.shape
        gradients = torch.empty_like(colour), torch.empty_like(weights)
        _backward[(batch * rays,)](colour, weights, gradient.contiguous(), *gradients, samples, channels, num_warps=1)
        return gradients


@triton.jit
def _ray(SAMPLES: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    """This program's ray, its samples [S, 1] and the channels [1, F]."""
    sample = tl.arange(0, triton.next_power_of_2(SAMPLES))[:, None]
    return tl.program_id(0).to(tl.int64), sample, tl.arange(0, triton.next_power_of_2(CHANNELS))[None, :]


@triton.jit
def _forward(
    colour: tl.tensor, weights: tl.tensor, blended: tl.tensor, SAMPLES: tl.constexpr, CHANNELS: tl.constexpr
) -> None:
    ray, sample, channel = _ray(SAMPLES, CHANNELS)
    at, inside = (ray * SAMPLES + sample) * CHANNELS + channel, (sample < SAMPLES) & (channel < CHANNELS)
    products = tl.load(weights + ray * SAMPLES + sample, sample < SAMPLES, 0.0) * tl.load(colour + at, inside, 0.0)
    tl.store(blended + ray * CHANNELS + channel, tl.sum(products, 0, keep_dims=True), channel < CHANNELS)


@triton.jit
def _backward(
    colour: tl.tensor, weights: tl.tensor, d_blended: tl.tensor, d_colour: tl.tensor, d_weights: tl.tensor,
    SAMPLES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    ray, sample, channel = _ray(SAMPLES, CHANNELS)
    at, inside = (ray * SAMPLES + sample) * CHANNELS + channel, (sample < SAMPLES) & (channel < CHANNELS)
    upstream = tl.load(d_blended + ray * CHANNELS + channel, channel < CHANNELS, 0.0)
    products = upstream * tl.load(colour + at, inside, 0.0)
    tl.store(d_colour + at, upstream * tl.load(weights + ray * SAMPLES + sample, sample < SAMPLES), inside)
    tl.store(d_weights + ray * SAMPLES + sample, tl.sum(products, 1, keep_dims=True), sample < SAMPLES)
