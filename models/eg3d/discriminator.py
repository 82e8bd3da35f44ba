"""EG3D's dual discriminator: it sees the final and the raw image together, and is told the camera."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from podia.config import Config
from podia.models.cameras import CAMERA_SIZE
from podia.models.devices import working_dtype
from podia.models.eg3d.layers import Conv, Dense, Mapping, leaky
from podia.models.images import resize
from podia.models.team import ALONE, Team

Widths = Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=10)]


class DiscriminatorConfig(Config):
    """The defaults are those of the published FFHQ model."""

    widths: Widths = (512, 512, 512, 512, 512, 256, 128, 64)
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
        self.fromrgb = Conv(6, inputs, 1, clamp) if first else None
        self.conv0 = Conv(inputs, inputs, 3, clamp)
        self.conv1 = Conv(inputs, outputs, 3, clamp, halves=True)
        self.skip = Conv(inputs, outputs, 1, None, halves=True, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.fromrgb:
            x = self.fromrgb(x)
        merged: Tensor = self.skip(x, math.sqrt(0.5)) + self.conv1(self.conv0(x), math.sqrt(0.5))
        return merged


class Epilogue(nn.Module):
    def __init__(self, width: int, group_size: int, clamp: float | None) -> None:
        super().__init__()
        self.conv = Conv(width + 1, width, 3, clamp)
        self.fc, self.out = Dense(16 * width, width), Dense(width, width)
        self.group_size = group_size

    def forward(self, x: Tensor) -> Tensor:
        groups = x.unflatten(0, (min(self.group_size, len(x)), -1))
        spread = (groups.var(0, correction=0) + 1e-8).sqrt().mean((1, 2, 3), keepdim=True)
        x = self.conv(torch.cat([x, spread.repeat(len(groups), 1, 4, 4)], 1))
        features: Tensor = self.out(leaky(self.fc(x.flatten(1))))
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
        x = torch.cat([image, resize(raw, image.shape[-1])], 1)
        x = x.to(working_dtype(x.device), memory_format=torch.channels_last)
        with torch.autocast(x.device.type, enabled=False):
            for block in self.blocks:
                x = block(x)
            features = self.b4(x.float())
            logits: Tensor = (features * self.mapping(None, cameras)).sum(1) / math.sqrt(features.shape[1])
        return logits


@dataclass
class MicroBatch:
    """Whole groups of a batch, so that the logits are those of the undivided batch."""

    group_size: int
    groups: range

    def __len__(self) -> int:
        return self.group_size * len(self.groups)

    def __call__(self, batch: Tensor) -> Tensor:
        return self._rows(batch).flatten(0, 1)

    def fill(self, batch: Tensor, values: Tensor) -> None:
        self._rows(batch).copy_(values.detach().unflatten(0, (self.group_size, -1)))

    def _rows(self, batch: Tensor) -> Tensor:
        return batch.unflatten(0, (self.group_size, -1))[:, self.groups.start : self.groups.stop]


def micro_batches(batch: int, group_size: int, limit: int, team: Team = ALONE) -> list[MicroBatch]:
    """This rank's share, in parts of at most `limit` rows, or else of one group."""
    size = min(group_size, batch)
    groups, step = team.share(batch // size), max(1, limit // size)
    return [MicroBatch(size, groups[start : start + step]) for start in range(0, len(groups), step)]
