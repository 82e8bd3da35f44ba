"""DATID-3D's two filters: a target must match its text, and still have its source's pose once made human again."""

import math

import torch
from pydantic import PositiveFloat
from torch import Tensor

from podia.config import Config, Probability
from podia.models.diffusion.sampler import SamplingConfig


class FilterConfig(Config):
    clip_distance: PositiveFloat = 0.7
    """The most that 1 - cosine may be."""
    pose_distance: PositiveFloat = 150.0
    """The most that the squared differences of yaw and pitch may add up to, in degrees."""
    least_share: Probability = 0.1
    """If fewer pass, those nearest to passing make up this share."""
    sampling: SamplingConfig = SamplingConfig(steps=50, return_step=700, guidance=8)
    """Of the reconstruction."""
    seed: int = 0

    def excess(self, clip_distances: Tensor, pose_distances: Tensor) -> Tensor:
        """[N]: above 1 for a target that fails either filter."""
        return torch.maximum(clip_distances / self.clip_distance, pose_distances / self.pose_distance)

    def kept(self, excess: Tensor) -> list[int]:
        count = max(int((excess <= 1).sum()), math.ceil(self.least_share * len(excess)), 1)
        return sorted(excess.argsort(stable=True)[:count].tolist())
