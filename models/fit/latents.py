"""A latent for each target that predicts its look, so that fitting them all leaves a generator to sample from.

Under latents that say nothing of their targets, such as the sources' own, a direct fit learns one mean head.
"""

import copy
import math
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, mse_loss
from torch.quasirandom import SobolEngine
from torch.special import ndtri

from podia.models.devices import upload
from podia.models.eg3d.generator import Generator
from podia.models.images import from_bytes
from podia.models.seeding import stream
from podia.models.training import scale_rate, warm_then_decay

THUMBNAIL = 16
LEADING = 4  # components in which kinds lie apart
ONE_KIND = 0.1  # variation in colour that the fit learns unaided, and better: the source's eyes then survive
OUTLIER = 2.0  # standard deviations. A target that went wrong must not get a region of styles to itself.
NEIGHBOURS = 32
LARGEST_TRANSPORT = 1024  # rows at a time, because its cost is cubic
PRIMING_STEPS, PRIMING_BATCH, PRIMING_RATE = 1000, 256, 2.0  # the mapping network divides its rate by 100


class Looks(NamedTuple):
    """Of N pictures, and then of their mirror images."""

    scores: Tensor  # [2, N, K] principal components, in units of colour
    latents: Tensor  # [2, N, Z] standard normal
    leading_axes: Tensor  # [LEADING, Z], the directions of the latents that follow the first components


def assign_latents(pixels: Tensor, angles: Tensor, own: Tensor, components: int, lopsided: int = 0) -> Looks:
    """Latents for pictures [N, 3, R, R] at a yaw and pitch [N, 2], as near to the latents `own` [N, Z] as can be.

    Of the `components` directions that predict the look, `lopsided` are for what a mirror changes, such as the light.
    """
    small = torch.cat([adaptive_avg_pool2d(from_bytes(part), THUMBNAIL) for part in pixels.split(64)])
    yaw, pitch = (angles / 90).T
    even_pose = torch.stack([torch.ones_like(yaw), yaw.abs(), yaw**2, pitch, pitch**2, pitch * yaw.abs()], 1)
    odd_pose = torch.stack([yaw, yaw * yaw.abs(), yaw * pitch], 1)
    components = min(components, own.shape[1])
    lopsided = min(lopsided, components // 2)
    even = _principal_components((small + small.flip(3)) / 2, even_pose, components - lopsided)
    odd = _principal_components((small - small.flip(3)) / 2, odd_pose, lopsided)
    normal = _with_mirrors(_jointly_normal(even), _by_rank(odd))
    left, _, right = torch.linalg.svd(normal[0].T @ own, full_matrices=False)
    axes = left @ right  # [K, Z], orthonormal: Procrustes' solution
    return Looks(_with_mirrors(even, odd), own + (normal - own @ axes.T) @ axes, axes[: min(LEADING, even.shape[1])])


def prime_mapping(generator: Generator, looks: Looks, spread: float, fit_steps: int) -> None:
    """Teaches the mapping network to add each look to its latent's style, `spread` strong. No image is rendered.

    Otherwise the fit spends its few steps on telling kinds apart, and draws cross-breeds.
    """
    scores, z = (upload(x.flatten(0, 1), generator.device) for x in (looks.scores, looks.latents))
    variation = float(scores.var(0).sum().sqrt()) - ONE_KIND
    if variation <= 0:
        return
    deviation = scores.std(0).clamp_min(1e-6)
    scores = (scores / deviation).clamp(-OUTLIER, OUTLIER) * deviation.sqrt()  # so that minor components count too
    basis = upload(torch.linalg.qr(torch.randn(generator.config.w_dim, scores.shape[1])).Q.T, generator.device)
    basis = basis * (spread * variation / (scores[:, : len(basis)] @ basis).std())  # [K, W]
    axes, source, mapping = upload(looks.leading_axes, z.device), copy.deepcopy(generator), generator.backbone.mapping
    steps = min(PRIMING_STEPS, 2 * fit_steps)
    adam = torch.optim.Adam([x for layer in mapping.layers for x in layer.parameters()], PRIMING_RATE, fused=True)
    for index in range(steps):
        # The leading components of one target with the rest of another, so that only those decide the kind.
        one, other = upload(torch.randint(len(z), [2, PRIMING_BATCH]), z.device)
        mixed = z[other] + (z[one] - z[other]) @ axes.T @ axes
        look = torch.cat([scores[one, : len(axes)], scores[other, len(axes) : len(basis)]], 1)
        with torch.no_grad():
            wanted = source.styles(mixed)[:, 0] + look @ basis
        mse_loss(generator.styles(mixed)[:, 0], wanted).backward()
        scale_rate(adam, warm_then_decay(steps)(index))
        adam.step()
        mapping.zero_grad()


def _with_mirrors(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack([torch.cat([even, odd], 1), torch.cat([even, -odd], 1)])


def _principal_components(images: Tensor, pose: Tensor, count: int) -> Tensor:
    """The first scores [N, count] of what the pose [N, P] does not explain."""
    features, pose = images.flatten(1).double(), pose.double()
    features = features - pose @ (torch.linalg.pinv(pose) @ features)
    directions = torch.linalg.eigh(features.T @ features).eigenvectors.flip(1)
    return (features @ directions[:, :count]).float() / math.sqrt(features.shape[1])


def _jointly_normal(scores: Tensor) -> Tensor:
    """Standard normal [N, K], so that each kind is drawn as often as it was seen, and no gap lies between two."""
    leading, minor = scores[:, :LEADING].clone(), scores[:, LEADING:].clone()
    normal = ndtri(SobolEngine(leading.shape[1], scramble=True, seed=0).draw(len(scores)).clamp(1e-4, 1 - 1e-4))
    parts = math.ceil(len(scores) / LARGEST_TRANSPORT)
    shuffled = torch.randperm(len(scores), generator=stream("transport"))  # a folder may be sorted by kind
    for rows, points in zip(shuffled.tensor_split(parts), normal.tensor_split(parts), strict=True):
        alike = torch.cdist(leading[rows], leading[rows]).argsort(dim=1, stable=True)[:, :NEIGHBOURS]
        minor[rows] /= minor[rows][alike].square().mean(1).sqrt() + 1e-9  # one kind may vary less than another
        _, dealt = linear_sum_assignment((leading[rows] @ points.T).numpy(), maximize=True)  # optimal transport
        leading[rows] = points[dealt]
    return torch.cat([leading, _by_rank(minor)], 1)


def _by_rank(scores: Tensor) -> Tensor:
    """Each column standard normal."""
    return ndtri((scores.argsort(dim=0, stable=True).argsort(0) + 0.5) / len(scores))
