"""The discriminator of Table 1: is this a real image that matches this condition, and from where is it seen?"""

import math
from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d, leaky_relu

from podia.config import Config
from podia.models.devices import working_dtype
from podia.models.eg3d.ops import convolve


class Widths(Config):
    widths: Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=10)] = (64, 128, 256, 400, 400, 400)
    """After the adapter, and after each block down to 4 pixels."""

    @property
    def resolution(self) -> int:
        return 2 << len(self.widths)


class CriticConfig(Widths):
    matching_size: PositiveInt = 712


class CoordConv(nn.Conv2d):
    """The coordinates' part is the same for every image, so it is convolved once and added."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs + 2, outputs, 3, padding=1)
        nn.init.kaiming_normal_(self.weight, 0.2)

    def forward(self, x: Tensor) -> Tensor:
        axis = torch.linspace(-1, 1, x.shape[-1], device=x.device)
        coordinates = torch.stack(torch.meshgrid(axis, axis, indexing="ij"))[None]
        offsets = conv2d(coordinates, self.weight[:, -2:], self.bias, padding=1)
        return leaky_relu(
            convolve(x, self.weight[:, :-2], 1, 1) + offsets.to(x.dtype, memory_format=torch.channels_last), 0.2
        )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = CoordConv(inputs, outputs), CoordConv(outputs, outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1, bias=False) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        skipped = convolve(avg_pool2d(x, 2), self.skip.weight, 1, 0) if self.skip else avg_pool2d(x, 2)
        return (avg_pool2d(self.second(self.first(x)), 2) + skipped) / math.sqrt(2)


class Critic(nn.Module):
    def __init__(self, config: CriticConfig) -> None:
        super().__init__()
        widths, self.config = config.widths, config
        self.adapter = nn.Conv2d(3, widths[0], 1)
        self.blocks = nn.Sequential(*(Block(a, b) for a, b in pairwise(widths)))
        self.joint, self.out = Block(widths[-1] + config.matching_size, widths[-1]), nn.Conv2d(widths[-1], 3, 2)

    def look(self, images: Tensor) -> Tensor:
        """Features [N, C, 4, 4], which any number of conditions can then be matched against."""
        x = images.to(working_dtype(images.device), memory_format=torch.channels_last)
        with torch.autocast(x.device.type, enabled=False):
            assert self.adapter.bias is not None
            x = convolve(x, self.adapter.weight, 1, 0) + self.adapter.bias.to(x.dtype)[:, None, None]
            features: Tensor = self.blocks(leaky_relu(x, 0.2))
        return features.float()

    def forward(self, features: Tensor, matching: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [N], and yaw and pitch [N, 2] in radians, given matching conditions [N, matching_size]."""
        with torch.autocast(features.device.type, enabled=False):
            x = torch.cat([features, matching[:, :, None, None].expand(-1, -1, 4, 4)], 1)
            output = self.out(self.joint(x)).flatten(1)
        return output[:, 0], output[:, 1:]
