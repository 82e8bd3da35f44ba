"""Algorithms 1 and 2 as one sampler. SD, DGD, PPD and S-to-G differ only in which denoiser takes which timesteps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from podia.config import Config, Probability
from podia.errors import InputError
from podia.models.depth import depth_condition
from podia.models.devices import upload
from podia.models.diffusion.autoencoder import Autoencoder, row_noise
from podia.models.diffusion.denoiser import Denoiser, Schedule
from podia.models.images import resize


class SamplingConfig(Config):
    steps: Annotated[int, Field(ge=1, le=999)] = 30
    """DEIS steps over the whole schedule, of which those above the return step are skipped."""
    return_step: PositiveInt = 990
    guidance: NonNegativeFloat = 10.0

    def timesteps(self, schedule: Schedule) -> list[int]:
        """The timesteps that are run, from the largest that is not above the return step."""
        solver = schedule.solver()
        solver.set_timesteps(self.steps)
        grid: list[int] = solver.timesteps.tolist()
        if self.return_step < grid[-1]:
            raise InputError(
                f"return_step is {self.return_step}, but the last of {self.steps} steps is at {grid[-1]}. Raise it."
            )
        return [t for t in grid if t <= self.return_step]


class HandoverConfig(SamplingConfig):
    eta: Probability = 0.4
    """The share of the schedule, from its noisy end, that the specialised model takes."""

    def is_specialised(self, t: int, schedule: Schedule) -> bool:
        return t > round((1 - self.eta) * len(schedule.alpha_bar), 6)


@dataclass
class Translator:
    """Text-guided image-to-image translation."""

    autoencoder: Autoencoder
    general: Denoiser
    config: SamplingConfig
    specialised: Denoiser | None = None  # takes the timesteps that a HandoverConfig gives it

    def denoiser_at(self, t: int) -> Denoiser:
        is_early = isinstance(self.config, HandoverConfig) and self.config.is_specialised(t, self.general.schedule)
        return self.specialised if self.specialised and is_early else self.general

    @torch.no_grad()
    def __call__(
        self, images: Tensor, texts: Sequence[str], streams: list[torch.Generator], depth: Tensor | None = None
    ) -> Tensor:
        """Translates images [N, 3, R, R], each with its own text, random stream and inverse depth [N, 1, h, w]."""
        latents = self.autoencoder.encode(images, streams)
        condition = None if depth is None else depth_condition(upload(depth, latents.device), latents.shape[-1])
        translated = self.autoencoder.decode(self.sample(latents, row_noise(latents, streams), texts, condition))
        return resize(translated, images.shape[-1])

    def sample(self, latents: Tensor, noise: Tensor, texts: Sequence[str], depth: Tensor | None) -> Tensor:
        """Algorithm 2. One solver runs throughout, so its history carries across the handover."""
        schedule = self.general.schedule
        timesteps = self.config.timesteps(schedule)
        solver = schedule.solver()
        solver.set_timesteps(self.config.steps)
        solver.set_begin_index(self.config.steps - len(timesteps))
        latents = schedule.add_noise(latents, noise, torch.tensor(timesteps[:1]))
        for t in timesteps:
            predicted = self.denoiser_at(t).guided_noise(latents, torch.tensor([t]), texts, depth, self.config.guidance)
            latents = solver.step(predicted, t, latents).prev_sample
        return latents
