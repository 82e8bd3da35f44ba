"""EG3D's dual discriminator: it sees the final and the raw image together, and is told the camera."""

import math
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from podia.config import Config
from podia.models.cameras import CAMERA_SIZE
from podia.models.eg3d.layers import Conv, Dense, Mapping, activate
from podia.models.images import resize


class DiscriminatorConfig(Config):
    """The defaults are those of the published FFHQ model."""

    widths: Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=10)] = (
        512,
        512,
        512,
        512,
        512,
        256,
        128,
        64,
    )
    """At 4, 8, 16... pixels, up to the image's size."""
    mapping_layers: Annotated[int, Field(ge=1, le=64)] = 8
    clamp: PositiveFloat | None = 256.0
    group_size: PositiveInt = 4
    """How many images of a batch share one standard deviation."""

    @property
    def resolution(self) -> int:
        return 2 << len(self.widths)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, first: bool, clamp: float | None) -> None:
        super().__init__()
        self.fromrgb = Conv(6, inputs, 1) if first else None
        self.conv0 = Conv(inputs, inputs, 3)
        self.conv1 = Conv(inputs, outputs, 3, halves=True)
        self.skip = Conv(inputs, outputs, 1, halves=True, bias=False)
        self.clamp = clamp

    def forward(self, x: Tensor) -> Tensor:
        if self.fromrgb:
            x = activate(self.fromrgb(x), self.clamp)
        residual = activate(self.conv1(activate(self.conv0(x), self.clamp)), self.clamp)
        merged: Tensor = (self.skip(x) + residual) * math.sqrt(0.5)
        return merged


class Epilogue(nn.Module):
    def __init__(self, width: int, group_size: int, clamp: float | None) -> None:
        super().__init__()
        self.conv, self.fc, self.out = Conv(width + 1, width, 3), Dense(16 * width, width), Dense(width, width)
        self.group_size, self.clamp = group_size, clamp

    def forward(self, x: Tensor) -> Tensor:
        groups = x.unflatten(0, (min(self.group_size, len(x)), -1))
        spread = (groups.var(0, correction=0) + 1e-8).sqrt().mean((1, 2, 3), keepdim=True)
        x = activate(self.conv(torch.cat([x, spread.repeat(len(groups), 1, 4, 4)], 1)), self.clamp)
        features: Tensor = self.out(activate(self.fc(x.flatten(1))))
        return features


class Discriminator(nn.Module):
    def __init__(self, config: DiscriminatorConfig) -> None:
        super().__init__()
        widths, top = config.widths, len(config.widths) - 1
        self.blocks = [
            Block(widths[level], widths[level - 1], level == top, config.clamp) for level in range(top, 0, -1)
        ]
        for index, block in enumerate(self.blocks):
            self.add_module(f"b{config.resolution >> index}", block)
        self.b4 = Epilogue(widths[0], config.group_size, config.clamp)
        self.mapping = Mapping(0, CAMERA_SIZE, widths[0], config.mapping_layers)
        self.config = config

    def forward(self, image: Tensor, raw: Tensor, cameras: Tensor) -> Tensor:
        """Logits [N] of images [N, 3, R, R] with their raw versions [N, 3, r, r]."""
        x = torch.cat([image, resize(raw, image.shape[-1])], 1).contiguous(memory_format=torch.channels_last)
        for block in self.blocks:
            x = block(x)
        with torch.autocast(x.device.type, enabled=False):
            features = self.b4(x.float())
            logits: Tensor = (features * self.mapping(None, cameras)).sum(1) / math.sqrt(features.shape[1])
        return logits


def micro_batches(batch: int, group_size: int, limit: int) -> list[Tensor]:
    """Splits a batch's rows into parts of about `limit`. Each holds whole groups, so the logits do not change."""
    groups = torch.arange(batch).view(min(group_size, batch), -1)
    return [part.flatten() for part in groups.split(max(1, limit // len(groups)), 1)]
