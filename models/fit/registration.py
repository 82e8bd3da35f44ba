"""Corrects a target's camera while it is fitted. Otherwise eyes that lie a few degrees apart average out.

It is one Gauss-Newton step on the render's own depth, as in Lucas and Kanade's tracker. So it needs no gradient through
the renderer, and converges in the few visits that a target gets.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from podia.models.cameras import project
from podia.models.devices import upload
from podia.models.images import resize
from podia.models.metrics.geometry import surface_points
from podia.models.radiance import Rendering

SIZE = 32  # pixels, at which a few degrees are about one
OBSERVATIONS = 100  # what a picture is worth: far fewer than its pixels, because neighbours err alike
PROBE = 0.01  # radians or world units, for the finite differences
FREEDOMS = 6  # a twist: turns about x, y and z in radians, and then shifts along them
MIRROR = (1, -1, -1, -1, 1, 1)  # a twist's signs for the mirror image


def moved(cameras: Tensor, twists: Tensor) -> Tensor:
    """Cameras [N, 25] after turns about the world's origin and shifts [N, 6]."""
    turn, shift = twists[:, :, None].chunk(2, 1)
    eye = torch.eye(3, device=twists.device).expand(len(twists), 3, 3)
    half = torch.linalg.cross(turn.expand_as(eye), eye, dim=1) / 2
    with torch.autocast(twists.device.type, enabled=False):
        rotation = eye + 2 * (half + half @ half) / (1 + turn.square().sum(1, keepdim=True) / 4)  # Cayley's
        pose = rotation @ cameras[:, :12].view(-1, 3, 4) + pad(shift, (3, 0))
    return torch.cat([pose.flatten(1), cameras[:, 12:]], 1)


class Corrections(nn.Module):
    """A twist for each target's camera. Their prior spreads are `turn_slack` degrees and `shift_slack` world units."""

    def __init__(self, count: int, turn_slack: float, shift_slack: float) -> None:
        super().__init__()
        turn = math.radians(turn_slack)
        self.twists = nn.Buffer(torch.zeros(count, FREEDOMS))
        self.slack = nn.Buffer(torch.tensor([turn / 2, turn, turn / 2, shift_slack, shift_slack, 0]), persistent=False)

    def read(self, rows: Tensor, flipped: Tensor) -> Tensor:
        """Twists [N, 6] of these rows, or of their mirror images."""
        return self.twists[upload(rows, self.twists.device)] * self._signs(flipped)

    def write(self, rows: Tensor, flipped: Tensor, twists: Tensor) -> None:
        for row, twist in zip(rows.tolist(), twists * self._signs(flipped), strict=True):  # in order: rows can repeat
            self.twists[row] = twist

    @torch.no_grad()
    def improved(self, made: Rendering, targets: Tensor, cameras: Tensor, twists: Tensor) -> Tensor:
        """Better twists [N, 6], given what was `made` from `moved(cameras, twists)`."""
        with torch.autocast(targets.device.type, enabled=False):
            image = resize(made.image.float(), SIZE)
            residual = (resize(targets, SIZE) - image).flatten(1)[..., None]  # [N, P, 1]
            jacobian = _jacobian(image, made, cameras, twists) * self.slack  # [N, P, 6], in units of the slack
            variance = residual.square().sum(1, keepdim=True) / OBSERVATIONS + 1e-8
            hessian = jacobian.mT @ jacobian / variance + torch.eye(FREEDOMS, device=image.device)
            gradient = jacobian.mT @ residual / variance - (twists / self.slack.clamp_min(1e-9))[..., None]
            return twists + self.slack * torch.linalg.solve_ex(hessian, gradient).result[..., 0]

    def _signs(self, flipped: Tensor) -> Tensor:
        return upload(torch.where(flipped[:, None], torch.tensor(MIRROR), 1), self.twists.device)


def _jacobian(image: Tensor, made: Rendering, cameras: Tensor, twists: Tensor) -> Tensor:
    """How each value of the image [N, 3, S, S] changes with each freedom: [N, 3 * S * S, 6]."""
    opacity = resize(made.opacity.float(), SIZE)
    depth = resize((made.depth * made.opacity).float(), SIZE) / opacity.clamp_min(1e-3)
    depth = depth.where(opacity > 1e-3, cameras[:, 3:12:4].norm(dim=1).view(-1, 1, 1, 1))
    points = surface_points(made._replace(depth=depth), moved(cameras, twists))
    steps = pad(PROBE * torch.eye(FREEDOMS, device=image.device), (0, 0, 1, 0))
    places = torch.stack([project(points, moved(cameras, twists + step))[0] for step in steps], -1)
    flow = (places[..., 1:] - places[..., :1]) * (SIZE / PROBE)  # [N, S * S, 2, 6] in pixels
    slope = torch.stack(torch.gradient(image, dim=(3, 2)), -1).flatten(2, 3)  # [N, 3, S * S, 2]
    return -torch.einsum("ncpd,npdk->ncpk", slope, flow).flatten(1, 2)
