"""The radiance field as one operation: tri-plane lookup and the decoder, from points to density and colour."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample

from podia.models.eg3d.layers import Dense
from podia.models.kernels import twin_of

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


def fold_planes(planes: Tensor, axes: PlaneAxes) -> dict[str, Tensor]:
    """Planes [N, 3C, R, R] as maps [N, C, R, R] whose lookups add up to the three planes' mean.

    Two planes over the same coordinates become one, which saves a third of the lookups in NVIDIA's layout.
    """
    folded: dict[str, Tensor] = {}
    for pair, plane in zip(axes, planes.movedim(1, -1).chunk(3, -1), strict=True):
        name = "".join(sorted(pair))
        oriented = plane if name == pair else plane.transpose(1, 2)
        folded[name] = folded[name] + oriented if name in folded else oriented
    return {name: (plane / 3).contiguous().movedim(-1, 1) for name, plane in folded.items()}


@twin_of("decode")
def decode(
    points: Tensor, planes: dict[str, Tensor], weights: DecoderWeights, colour: bool = True
) -> tuple[Tensor, Tensor]:
    """Raw density [N, M] and colour [N, F, M] at points [N, M, 3] in [-1, 1]. Without `colour`, F is 0."""
    first, *others = (
        grid_sample(plane, _project(points, pair)[:, None], align_corners=False)[:, :, 0]
        for pair, plane in planes.items()
    )
    features = sum(others, first)

    def layer(weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        return torch.baddbmm(bias[:, None], weight.expand(len(x), -1, -1), x)

    hidden = _Softplus.apply(layer(weights.hidden, weights.hidden_bias, features))
    # Density spans hundreds, and an error of 1 moves the surface.
    with torch.autocast(points.device.type, enabled=False):
        density = layer(weights.output[:1], weights.output_bias[:1], hidden.float())[:, 0]
    rows = slice(1, None if colour else 1)
    return density, layer(weights.output[rows], weights.output_bias[rows], hidden).sigmoid()


class _Softplus(torch.autograd.Function):
    """torch's own spends most of a CPU render in log1p, whose accuracy near zero is of no use here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.relu().sub_(x.abs().sigmoid_().log_())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return torch.sigmoid(x).mul_(gradient)


def _project(points: Tensor, pair: str) -> Tensor:
    first, second = ("xyz".index(axis) for axis in pair)
    return points[..., first : second + 1 : second - first].contiguous()
