"""Exact measures of an adapted mini generator, against the world's true heads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from podia.models.eg3d.generator import Generator
from podia.models.mini.judge import Judge
from podia.models.mini.species import TRAITS, make_head, species_of
from podia.models.mini.world import POSES, RIG
from podia.models.seeding import stream

SAMPLES = 200


@dataclass
class Likeness:
    right_species: float
    yaw_error: float  # mean, in degrees


def likeness(judge: Judge, images: Tensor, yaw: Tensor, kind: str) -> Likeness:
    """How the judge sees images [N, 3, R, R] that should show `kind` at `yaw` [N]."""
    verdict = judge.verdict(images)
    right = [kind in (judged, species_of(judged)) for judged in verdict.kinds]
    return Likeness(sum(right) / len(right), float((verdict.yaw - yaw).abs().mean()))


def variety(images: Tensor) -> float:
    """The mean deviation of a pixel across images [N, 3, R, R] of one pose."""
    return float(images.clamp(-1, 1).std(0).mean())


def sample_poses(count: int = SAMPLES) -> tuple[Tensor, Tensor]:
    return POSES.angles(torch.rand(count, 2, generator=stream("evaluation")))


@torch.no_grad()
def depth_errors(generator: Generator, kind: str, truncation: float = 1.0) -> tuple[float, float]:
    """Mean errors, in world units, against the typical individual of `kind`.

    The first is over its whole silhouette, where a ray that the generator lets through ends at the far limit.
    The second is only where both are solid, so it ignores the outline.
    """
    assert generator.config.volume.limits
    cameras, head = RIG.cameras(*sample_poses()), make_head(kind, torch.zeros(TRAITS))
    views = [head.render(camera, generator.config.render_resolution) for camera in cameras]
    truth, inside = torch.stack([view.depth for view in views]), torch.stack([view.coverage for view in views]) == 1
    made = generator(generator.styles(generator.latents(range(SAMPLES)), truncation=truncation), cameras)
    solid = made.opacity > 0.5
    error = (made.depth.where(solid, generator.config.volume.limits[1]) - truth).abs()
    return float(error[inside].mean()), float(error[inside & solid].mean())
