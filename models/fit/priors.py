"""What a head is like where the pictures do not say: solid, round, smooth and symmetric."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from podia.models.eg3d.generator import TriPlaneField
from podia.models.volume import SURFACE_DENSITY

MARGIN = 0.5
DOME_TOP, DOME_FALL, DOME_CELLS = 0.25, 1.6, 3  # in units of the box


def hollowness(field: TriPlaneField, points: Tensor, shrink: Tensor) -> Tensor:
    """Matter at points [N, M, 3] with none at `shrink` [N, M, 1] of their way from the centre.

    A shape with none of that is star-shaped, and so has no hole, cavity or floater. The pictures overrule it.
    """
    density = field.density(torch.cat([points, points * shrink], 1))
    outer, inner = (density / SURFACE_DENSITY - 1).asinh().chunk(2, 1)  # densities span hundreds
    return ((MARGIN + outer).relu() * (MARGIN - inner).relu()).mean()


def off_dome(surface: Tensor, opacity: Tensor) -> Tensor:
    """How far the surface [N, r * r, 3], in units of the box, lies from a paraboloid. Opacities are [N, 1, r, r].

    Only the mean over each cell counts, which leaves a nose or an eye socket to the pictures.
    """
    x, y, z = surface.unflatten(1, opacity.shape[2:]).unbind(-1)
    gap = z - (DOME_TOP - DOME_FALL * (x.square() + y.square())).clamp_min(-DOME_TOP)
    return adaptive_avg_pool2d(opacity * gap[:, None], DOME_CELLS).square().mean()


def roughness(field: TriPlaneField, surface: Tensor, opacity: Tensor, nudges: Tensor) -> Tensor:
    """The density's bend over its slope, across `nudges` of surface points [N, M, 3] with opacities [N, M]."""
    before, here, after = field.density(torch.cat([surface - nudges, surface, surface + nudges], 1)).chunk(3, 1)
    bend = (opacity * (before - 2 * here + after).abs()).mean(1)
    slope = (opacity * (after - before).abs()).mean(1)
    return (bend / (slope + 1)).mean()


def asymmetry(field: TriPlaneField, surface: Tensor, opacity: Tensor) -> Tensor:
    """The difference in features between surface points [N, M, 3] and their mirror images."""
    mirrored = torch.cat([-surface[..., :1], surface[..., 1:]], -1)
    here, there = field(torch.cat([surface, mirrored], 1))[1].float().chunk(2, 2)
    return (opacity[:, None] * (here - there).abs()).mean()
