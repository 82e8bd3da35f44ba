"""The radiance field as one operation: tri-plane lookup and the decoder, from points to density and colour."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample

from podia.models.eg3d.layers import Dense
from podia.models.kernels import twin_of
from podia.models.volume import softplus

AxisPair = Literal["xy", "xz", "yx", "yz", "zx", "zy"]
PlaneAxes = tuple[AxisPair, AxisPair, AxisPair]  # the coordinates that index each plane's columns and rows

NVIDIA_PLANES: PlaneAxes = ("xy", "xz", "zx")  # no yz: a known slip, with which every released model was trained


class DecoderWeights(NamedTuple):
    hidden: Tensor  # [H, C]
    hidden_bias: Tensor  # [H]
    output: Tensor  # [1 + F, H]: density, then colour
    output_bias: Tensor  # [1 + F]


class Decoder(nn.Module):
    def __init__(self, plane_channels: int, width: int, feature_channels: int, rate: float) -> None:
        super().__init__()
        self.layers = (Dense(plane_channels, width, rate), Dense(width, 1 + feature_channels, rate))
        self.net = nn.ModuleDict({"0": self.layers[0], "2": self.layers[1]})

    def weights(self) -> DecoderWeights:
        hidden, output = self.layers
        return DecoderWeights(*hidden.scaled(), *output.scaled())


class Planes(NamedTuple):
    maps: Tensor  # [N, P, R, R, C], whose lookups add up to the three planes' mean
    axes: tuple[int, ...]  # for each map, the coordinate of its columns and that of its rows


def fold_planes(planes: Tensor, axes: PlaneAxes) -> Planes:
    """Takes [N, 3C, R, R]. Two planes over the same coordinates become one, which saves NVIDIA's layout a third."""
    folded: dict[str, Tensor] = {}
    for pair, plane in zip(axes, planes.movedim(1, -1).chunk(3, -1), strict=True):
        name = "".join(sorted(pair))
        oriented = plane if name == pair else plane.transpose(1, 2)
        folded[name] = folded[name] + oriented if name in folded else oriented
    return Planes(torch.stack(list(folded.values()), 1).div_(3), tuple(map("xyz".index, "".join(folded))))


@twin_of("decode")
def decode(points: Tensor, planes: Planes, weights: DecoderWeights, colour: bool = True) -> tuple[Tensor, Tensor]:
    """Raw density [N, M] and colour [N, F, M] at points [N, M, 3] in [-1, 1]. Without `colour`, F is 0."""
    # The planes go side by side in the batch, which is all that grid_sample spreads over a CPU's threads.
    columns, rows = (torch.stack([points[..., axis] for axis in planes.axes[start::2]], 1) for start in (0, 1))
    grid = torch.stack([columns, rows], -1).flatten(0, 1)[:, None]
    maps = planes.maps.flatten(0, 1).movedim(-1, 1)
    features = grid_sample(maps, grid, align_corners=False)
    features = features.view(len(points), -1, maps.shape[1], points.shape[1]).sum(1)

    def layer(weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        return torch.baddbmm(bias[:, None], weight.expand(len(x), -1, -1), x)

    hidden = softplus(layer(weights.hidden, weights.hidden_bias, features))
    # Density spans hundreds, and an error of 1 moves the surface.
    with torch.autocast(points.device.type, enabled=False):
        density = layer(weights.output[:1], weights.output_bias[:1], hidden.float())[:, 0]
    wanted = slice(1, None if colour else 1)
    return density, layer(weights.output[wanted], weights.output_bias[wanted], hidden).sigmoid()
