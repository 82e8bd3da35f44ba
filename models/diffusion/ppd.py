"""Training the pose-preserved diffusion model (supplement B.1): the source's depth, the target's latent and text."""

import math
from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from podia.config import Config, Probability
from podia.models.devices import upload
from podia.models.diffusion.denoiser import Denoiser
from podia.models.seeding import shuffled_rows
from podia.models.team import ALONE, Team
from podia.models.training import Descent, warm_then_decay


class PpdConfig(Config):
    epochs: PositiveFloat = 2.0
    batch: PositiveInt = 2
    learning_rate: PositiveFloat = 5e-6
    decay: bool = False
    """Warm the rate up and bring it down to zero, rather than holding it."""
    text_dropout: Probability = 0.1
    """How often the text is left out, which guidance relies on."""
    noise_skew: PositiveFloat = 1.0
    """Timesteps are T u^(1 / skew) for uniform u. Above 1, more of them are the noisy ones that decide the pose."""
    seed: int = 0

    def steps(self, pairs: int) -> int:
        return math.ceil(self.epochs * pairs / self.batch)


@dataclass
class EncodedPairs:
    latents: Tensor  # [N, C, h, w] of the targets
    texts: list[str]
    sources: Tensor  # [N] indices into `depths`
    depths: Tensor  # [S, 1, h, w] of the sources


def ppd_trainer(denoiser: Denoiser, pairs: EncodedPairs, config: PpdConfig, team: Team = ALONE) -> Descent:
    unet = denoiser.unet.train().requires_grad_()
    count, device = len(pairs.texts), unet.device
    share = team.share(config.batch)

    def draw(index: int) -> tuple[Tensor, ...]:
        rows = shuffled_rows(config.seed, index, config.batch, count)
        t = denoiser.schedule.draw_timesteps(len(rows), config.noise_skew)
        latents, depths = upload(pairs.latents[rows], device), upload(pairs.depths[pairs.sources[rows]], device)
        batch = denoiser.exercise(latents, t, [pairs.texts[row] for row in rows], depths, config.text_dropout)
        return tuple(part[share.start : share.stop] for part in batch)

    adam = torch.optim.Adam(unet.parameters(), config.learning_rate, fused=True)
    schedule = warm_then_decay(config.steps(count)) if config.decay else lambda index: 1.0
    return Descent(unet, lambda *batch: denoiser.loss(*batch) * len(share) / config.batch, [adam], schedule, draw, team)
