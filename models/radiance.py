"""What every 3D generator here offers, so that pictures, videos, meshes and metrics are written once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from podia.models.cameras import Rig
from podia.models.devices import upload
from podia.models.volume import Volume


class Rendering(NamedTuple):
    image: Tensor  # [N, 3, R, R] in about [-1, 1]
    raw: Tensor  # [N, 3, r, r] before super-resolution
    features: Tensor  # [N, F, r, r]
    opacity: Tensor  # [N, 1, r, r]
    depth: Tensor  # [N, 1, r, r] distance along the ray


class Field(Protocol):
    def density(self, points: Tensor) -> Tensor:
        """Raw density [N, M] at world points [N, M, 3]."""


class Optics(Protocol):
    @property
    def z_dim(self) -> int: ...
    @property
    def rig(self) -> Rig: ...
    @property
    def volume(self) -> Volume: ...
    @property
    def resolution(self) -> int: ...


class Generator3D(nn.Module, ABC):
    """Latents to styles, styles to a field, and a field to pictures."""

    config: Optics

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def latents(self, seeds: Iterable[int]) -> Tensor:
        """z [N, z_dim]. A seed gives the same face as in NVIDIA's scripts."""
        z = np.stack([np.random.RandomState(seed).standard_normal(self.config.z_dim) for seed in seeds])
        return upload(torch.from_numpy(z).float(), self.device)

    @abstractmethod
    def styles(self, z: Tensor, condition: Tensor | None = None, truncation: float = 1.0) -> Tensor:
        """ws [N, layer, width]."""

    @abstractmethod
    def field(self, ws: Tensor) -> Field: ...

    @abstractmethod
    def view(self, field: Any, ws: Tensor, cameras: Tensor) -> Rendering:
        """Renders fields that were already made, each from its camera [N, 25]."""
