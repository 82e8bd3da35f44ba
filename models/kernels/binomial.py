"""The [1, 3, 3, 1] filter, sliding down the image so that each row is filtered across only once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from podia.models.kernels.tiles import channels_last, own_tile, tile_shape

TILE = 1024
ROWS = 32  # of output, for each program


def binomial(x: Tensor, padding: int, gain: float, up: int, down: int) -> Tensor:
    batch, channels, *size = x.shape
    height, width = (((side - 1) * up + 2 * padding - 3) // down + 1 for side in size)
    y = torch.empty(batch, channels, height, width, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    shape = tile_shape(channels, TILE)
    grid = (
        triton.cdiv(width, shape["PIXELS"]) * triton.cdiv(channels, shape["CHANNELS"]),
        batch,
        triton.cdiv(height, ROWS),
    )
    _filter[grid](channels_last(x), y, gain / 64, *size, height, width, channels, padding, up, down, ROWS, **shape)
    return y


@triton.jit
def _across(
    x: tl.tensor, row: tl.tensor, left: tl.tensor, channel: tl.tensor,
    height: tl.tensor, width: tl.tensor, channels: tl.tensor, UP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One row filtered along its length. Positions count the zeros that `UP` puts between pixels."""
    total = tl.zeros((left.shape[0], channel.shape[1]), tl.float32)
    if (row >= 0) & (row < height * UP) & (row % UP == 0):
        for tap in tl.static_range(4):
            column = left + tap
            inside = (column >= 0) & (column < width * UP) & (column % UP == 0) & (channel < channels)
            value = tl.load(x + (row // UP * width + column // UP) * channels + channel, inside, 0.0)
            total += (1 if tap % 3 == 0 else 3) * value.to(tl.float32)
    return total


@triton.jit(do_not_specialize=["height", "width", "out_height", "out_width", "padding"])
def _filter(
    x: tl.tensor, y: tl.tensor, gain: tl.tensor, height: tl.tensor, width: tl.tensor,
    out_height: tl.tensor, out_width: tl.tensor, channels: tl.tensor, padding: tl.tensor,
    UP: tl.constexpr, DOWN: tl.constexpr, ROWS: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    image, run, channel = own_tile(channels, CHANNELS)
    x += image * height * width * channels
    y += image * out_height * out_width * channels
    column, top = run * PIXELS + tl.arange(0, PIXELS)[:, None], tl.program_id(2) * ROWS
    left, inside = column * DOWN - padding, (column < out_width) & (channel < channels)
    # Three separate values: Triton would take `a = b` for no change if they began as the same one.
    a = tl.zeros((PIXELS, CHANNELS), tl.float32)
    b = tl.zeros((PIXELS, CHANNELS), tl.float32)
    c = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for step in range((tl.minimum(ROWS, out_height - top) - 1) * DOWN + 4):
        d = _across(x, top * DOWN - padding + step, left, channel, height, width, channels, UP)
        if (step >= 3) & ((step - 3) % DOWN == 0):
            row = top + (step - 3) // DOWN
            tl.store(y + (row * out_width + column) * channels + channel, gain * (a + d + 3 * (b + c)), inside)
        a, b, c = b, c, d
