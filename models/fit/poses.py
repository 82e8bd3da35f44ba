"""Yaw and pitch for a set of centred heads that come with no cameras.

Turning a head is among the largest things that a mirror changes in such a set, so yaw is read from the pictures'
edges. A probe, which sees only a sample, says which edges. Its own angles are too small for heads unlike those that it
was fitted on, so the scale comes from how far the edges move, against renders of known yaw.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from podia.models.images import resize

SIZE, CELL, DIRECTIONS = 32, 4, 8
MOST_YAW, MOST_PITCH = 60.0, 30.0


def edge_histograms(images: Tensor) -> Tensor:
    """[N, 2, D] of images [N, 3, R, R]: the part that a mirror turns round, and the part that it keeps."""
    seen, mirrored = (_histograms(x).flatten(1) for x in (images, images.flip(3)))
    return torch.stack([seen - mirrored, seen + mirrored], 1)


def find_angles(edges: Tensor, sample: Tensor, probed: Tensor, known_movement: float) -> Tensor:
    """Yaw and pitch [N, 2] in degrees, from `edge_histograms` [N, 2, D]. The set's mean pitch counts as level.

    `probed` [M, 2] are the probe's angles of the rows `sample` [M]. `known_movement` is that of renders.
    """
    odd, even = edges.unbind(1)
    turn = _regress(odd, sample, probed[:, 0])
    yaw = turn * movement(edges, turn) / max(known_movement, 1e-9)
    pitch = _regress(even - even.mean(0), sample, probed[:, 1] - probed[:, 1].mean())
    return torch.stack([yaw.clamp(-MOST_YAW, MOST_YAW), pitch.clamp(-MOST_PITCH, MOST_PITCH)], 1)


def movement(edges: Tensor, yaw: Tensor) -> float:
    """How much of the edges [N, 2, D] one unit of yaw [N] moves."""
    odd, even = edges.unbind(1)
    slope = yaw @ odd / yaw.square().sum().clamp_min(1e-9)
    return float(slope.norm() / even.mean(0).norm().clamp_min(1e-9))


def _histograms(images: Tensor) -> Tensor:
    """Dalal and Triggs' oriented gradients [N, DIRECTIONS, 8, 8], which light and coat change little."""
    down, across = torch.gradient(resize(images, SIZE).mean(1, keepdim=True), dim=(2, 3))
    angles = torch.arange(DIRECTIONS, device=images.device)[:, None, None] * (2 * torch.pi / DIRECTIONS)
    energy = avg_pool2d((across * angles.cos() + down * angles.sin()).relu().square(), CELL)
    nearby = avg_pool2d(energy.sum(1, keepdim=True), 3, 1, 1)
    return (energy / (nearby + 1e-3)).sqrt()


def _regress(features: Tensor, sample: Tensor, labels: Tensor) -> Tensor:
    """[N]: partial least squares with one component, from features [N, D] to the sample's labels [M]."""
    scores = features @ (labels @ features[sample])
    return scores * (scores[sample] @ labels) / scores[sample].square().sum().clamp_min(1e-9)
