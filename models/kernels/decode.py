"""Plane lookup and the decoder in one kernel. The backward pass recomputes, so only points and planes are kept.

C, H and F are the widths of the planes, of the hidden layer and of the colour.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from podia.models.devices import working_dtype

FORWARD = {"POINTS": 64, "STEPS": 8, "num_warps": 4, "num_stages": 1}
BACKWARD = {"POINTS": 64, "STEPS": 32, "num_warps": 4, "num_stages": 1}


def decode(
    points: Tensor, planes: tuple[Tensor, tuple[int, ...]], weights: Sequence[Tensor], colour: bool = True
) -> tuple[Tensor, Tensor]:
    assert not points.requires_grad, "the kernel has no gradient for points"
    density, colours = _Decode.apply(points.contiguous(), *planes, colour, *(x.contiguous() for x in weights))
    return density, colours.transpose(1, 2)


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, maps: Tensor, axes: tuple[int, ...], colour: bool, *weights: Tensor) -> Any:
        maps = maps.to(working_dtype(points.device)).contiguous()
        (batch, count, _), (*_, size, channels) = points.shape, maps.shape
        features = len(weights[2]) - 1 if colour else 0
        density, colours = points.new_empty(batch, count), maps.new_empty(batch, count, features)
        ctx.sizes = count, size, axes, channels, len(weights[0]), features
        ctx.save_for_backward(points, maps, *weights)
        _forward[_grid(points, FORWARD)](points, maps, *weights, density, colours, *ctx.sizes, **FORWARD)
        return density, colours

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_density: Tensor, d_colours: Tensor) -> tuple[Tensor | None, ...]:
        points, *inputs = ctx.saved_tensors
        d_maps, *d_weights = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs)
        upstream = d_density.contiguous(), d_colours.contiguous()
        _backward[_grid(points, BACKWARD)](points, *inputs, *upstream, d_maps, *d_weights, *ctx.sizes, **BACKWARD)
        return None, d_maps, None, None, *d_weights


def _grid(points: Tensor, launch: dict[str, int]) -> tuple[int, int]:
    return triton.cdiv(points.shape[1], launch["POINTS"] * launch["STEPS"]), len(points)


@triton.jit
def _span(SIZE: tl.constexpr) -> tl.tensor:
    """Indices that cover SIZE. A matrix product needs a power of two, and at least 16."""
    return tl.arange(0, triton.next_power_of_2(SIZE + (16 - SIZE) * (SIZE < 16)))


@triton.jit
def _cells(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Offsets into a matrix, and which of them are not padding."""
    row, column = _span(ROWS)[:, None], _span(COLUMNS)[None, :]
    return row * COLUMNS + column, (row < ROWS) & (column < COLUMNS)


@triton.jit
def _matrix(pointer: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    at, real = _cells(ROWS, COLUMNS)
    return tl.load(pointer + at, real, 0.0)


@triton.jit
def _row(pointer: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + _span(SIZE), _span(SIZE) < SIZE, 0.0)[None, :]


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@triton.jit
def _tap(position: tl.tuple, size: tl.tensor, AXES: tl.constexpr, TAP: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """One corner in one plane: offsets [B, C] of its texels, their bilinear weights [B, 1], and which exist."""
    u = (position[AXES[TAP // 4 * 2]] + 1) * (size / 2) - 0.5
    v = (position[AXES[TAP // 4 * 2 + 1]] + 1) * (size / 2) - 0.5
    column, row, channel = tl.floor(u) + TAP % 2, tl.floor(v) + TAP // 2 % 2, _span(C)[None, :]
    inside = (column >= 0) & (column < size) & (row >= 0) & (row < size) & (channel < C)
    texel = (TAP // 4 * size + row.to(tl.int32)) * size + column.to(tl.int32)
    return texel * C + channel, (1 - tl.abs(u - column)) * (1 - tl.abs(v - row)), inside


@triton.jit
def _look_up(
    planes: tl.tensor, points: tl.tensor, live: tl.tensor, size: tl.tensor, AXES: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """The coordinates of points [B, 1], and their features [B, C]. Those past the end lie outside every plane."""
    position = tl.load(points, live, 2.0), tl.load(points + 1, live, 2.0), tl.load(points + 2, live, 2.0)
    features = tl.zeros((points.shape[0], _span(C).shape[0]), tl.float32)
    for tap in tl.static_range(2 * len(AXES)):
        at, weight, inside = _tap(position, size, AXES, tap, C)
        features += weight * tl.load(planes + at, inside, 0.0).to(tl.float32)
    return position, features.to(planes.dtype.element_ty)


@triton.jit
def _decay(x: tl.tensor) -> tl.tensor:
    """exp(-x), without the steps that tl.exp spends on denormal numbers."""
    return tl.exp2(x * -1.4426950408889634)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + e) is a polynomial, within 2e-6, because the logarithm would cost more than the rest together."""
    e = _decay(tl.abs(x))
    series = ((((-0.01833886 * e + 0.08556991) * e - 0.19376093) * e + 0.31764905) * e - 0.49787507) * e + 0.99990164
    return tl.maximum(x, 0.0) + series * e


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1 + _decay(x))  # one instruction, where a division takes several
    return root * root


@triton.jit
def _forward(
    points: tl.tensor, planes: tl.tensor, w1: tl.tensor, b1: tl.tensor, w2: tl.tensor, b2: tl.tensor,
    density: tl.tensor, colours: tl.tensor, count: tl.tensor, size: tl.tensor,
    AXES: tl.constexpr, C: tl.constexpr, H: tl.constexpr, F: tl.constexpr, POINTS: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    half: tl.constexpr = planes.dtype.element_ty
    image = tl.program_id(1).to(tl.int64)
    planes += image * (len(AXES) // 2 * C) * size * size
    to_hidden, hidden_bias = tl.trans(_matrix(w1, H, C).to(half)), _row(b1, H)
    to_colour, colour_bias = tl.trans(_matrix(w2 + H, F, H).to(half)), _row(b2 + 1, F)
    to_density, density_bias, channel = _row(w2, H), tl.load(b2), _span(F)[None, :]
    for step in range(STEPS):
        index = (tl.program_id(0) * STEPS + step) * POINTS + tl.arange(0, POINTS)[:, None]
        point, live = image * count + index, index < count
        _, features = _look_up(planes, points + 3 * point, live, size, AXES, C)
        hidden = _softplus(_product(features, to_hidden) + hidden_bias)
        tl.store(density + point, tl.sum(hidden * to_density, 1, keep_dims=True) + density_bias, live)
        if F > 0:
            colour = _sigmoid(_product(hidden.to(half), to_colour) + colour_bias)
            tl.store(colours + point * F + channel, colour, live & (channel < F))


@triton.jit
def _backward(
    points: tl.tensor, planes: tl.tensor, w1: tl.tensor, b1: tl.tensor, w2: tl.tensor, b2: tl.tensor,
    d_density: tl.tensor, d_colours: tl.tensor,
    d_planes: tl.tensor, d_w1: tl.tensor, d_b1: tl.tensor, d_w2: tl.tensor, d_b2: tl.tensor,
    count: tl.tensor, size: tl.tensor,
    AXES: tl.constexpr, C: tl.constexpr, H: tl.constexpr, F: tl.constexpr, POINTS: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    half: tl.constexpr = planes.dtype.element_ty
    image = tl.program_id(1).to(tl.int64)
    start = image * (len(AXES) // 2 * C) * size * size
    first, hidden_bias = _matrix(w1, H, C).to(half), _row(b1, H)
    second, colour_bias = _matrix(w2 + H, F, H).to(half), _row(b2 + 1, F)
    to_density, channel = _row(w2, H), _span(F)[None, :]
    # Sums over points wait until the end, because they make the threads wait for each other.
    of_first, of_second = tl.zeros(first.shape, tl.float32), tl.zeros(second.shape, tl.float32)
    of_hidden_bias = tl.zeros((POINTS, first.shape[0]), tl.float32)
    of_colour_bias = tl.zeros((POINTS, second.shape[0]), tl.float32)
    of_density, of_density_bias = of_hidden_bias, tl.zeros((POINTS, 1), tl.float32)
    for step in range(STEPS):
        index = (tl.program_id(0) * STEPS + step) * POINTS + tl.arange(0, POINTS)[:, None]
        point, live = image * count + index, index < count
        position, features = _look_up(planes + start, points + 3 * point, live, size, AXES, C)
        hidden = _softplus(_product(features, tl.trans(first)) + hidden_bias)
        upstream = tl.load(d_density + point, live, 0.0)
        of_density += upstream * hidden
        of_density_bias += upstream
        d_hidden = upstream * to_density
        if F > 0:
            colour = _sigmoid(_product(hidden.to(half), tl.trans(second)) + colour_bias)
            d_logits = tl.load(d_colours + point * F + channel, live & (channel < F), 0.0) * (colour * (1 - colour))
            of_colour_bias += d_logits
            of_second = _product(tl.trans(d_logits.to(half)), hidden.to(half), of_second)
            d_hidden = _product(d_logits.to(half), second, d_hidden)
        d_linear = d_hidden * (1 - _decay(hidden))
        of_hidden_bias += d_linear
        of_first = _product(tl.trans(d_linear.to(half)), features, of_first)
        d_features = _product(d_linear.to(half), first)
        for tap in tl.static_range(2 * len(AXES)):
            at, weight, inside = _tap(position, size, AXES, tap, C)
            tl.atomic_add(d_planes + start + at, weight * d_features, inside, sem="relaxed")

    _add_matrix(d_w1, of_first, H, C)
    _add_rows(d_b1, of_hidden_bias, H)
    _add_rows(d_w2, of_density, H)
    tl.atomic_add(d_b2, tl.sum(of_density_bias), sem="relaxed")
    if F > 0:
        _add_matrix(d_w2 + H, of_second, F, H)
        _add_rows(d_b2 + 1, of_colour_bias, F)


@triton.jit
def _add_matrix(total: tl.tensor, values: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    at, real = _cells(ROWS, COLUMNS)
    tl.atomic_add(total + at, values, real, sem="relaxed")


@triton.jit
def _add_rows(total: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> None:
    tl.atomic_add(total + _span(SIZE), tl.sum(values, 0), _span(SIZE) < SIZE, sem="relaxed")
