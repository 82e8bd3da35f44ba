"""What the kernels over feature maps share: a program takes a run of pixels and a block of channels of one image."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048  # elements that a program holds at once
WIDEST = 64  # channels


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def tile_shape(channels: int, size: int = TILE) -> dict[str, int]:
    """As many channels as divide evenly, within WIDEST, and pixels for the rest."""
    divisor = channels & -channels
    width = min(WIDEST, divisor if divisor >= 16 else triton.next_power_of_2(channels))
    return {"PIXELS": size // width, "CHANNELS": width}


def tile_grid(x: Tensor, shape: dict[str, int], steps: int = 1) -> tuple[int, int, int]:
    """Programs over [N, C, H, W] that each take `steps` tiles. Channels vary fastest, as they do in memory."""
    runs = triton.cdiv(x.shape[2] * x.shape[3], shape["PIXELS"] * steps)
    return runs * triton.cdiv(x.shape[1], shape["CHANNELS"]), len(x), 1


@triton.jit
def own_tile(channels: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """This program's image, its run's number, and its channels [1, CHANNELS]."""
    blocks = tl.cdiv(channels, CHANNELS)
    channel = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return tl.program_id(1).to(tl.int64), tl.program_id(0) // blocks, channel
