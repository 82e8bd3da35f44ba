"""StyleGANFusion: score distillation (S5), with its directional and perceptual regularisers."""

import re
from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from torch import Tensor

from podia.models.baselines.guided import Guidance, GuidedConfig
from podia.models.diffusion.autoencoder import Autoencoder
from podia.models.diffusion.denoiser import Denoiser
from podia.models.encoders import Encoder

GRADIENT_SCALE = 100


class FusionConfig(GuidedConfig):
    batch: PositiveInt = 1
    learning_rate: PositiveFloat = 8e-4
    trains: re.Pattern[str] = re.compile(r"^(backbone\.synthesis|superresolution)\.(?!.*bias)")
    checks: NonNegativeInt = 0
    guidance: NonNegativeFloat = 100.0
    timesteps: tuple[NonNegativeInt, NonNegativeInt] = (10, 500)
    direction_weight: NonNegativeFloat = 0.5
    perceptual_weight: NonNegativeFloat = 20.0

    @field_validator("timesteps")
    @classmethod
    def _is_a_range(cls, timesteps: tuple[int, int]) -> tuple[int, int]:
        if not timesteps[0] <= timesteps[1] < 1000:
            raise ValueError("it must rise, and stay below 1000")
        return timesteps


def score_gradient(predicted: Tensor, reference: Tensor, alpha_bar: float) -> Tensor:
    """The gradient on latents [N, C, h, w] from two noises, each first scaled to unit variance."""
    unit = [noise * noise.square().mean((1, 2, 3), keepdim=True).rsqrt() for noise in (predicted, reference)]
    return ((1 - alpha_bar) * (unit[0] - unit[1]) / GRADIENT_SCALE).clamp(-1, 1)


def with_gradient(latents: Tensor, gradient: Tensor) -> Tensor:
    """A loss that sends `gradient` into each row of `latents`, averaged over the batch."""
    return (latents - (latents - gradient).detach()).square().sum() / (2 * len(latents))


def diffusion_guidance(
    config: FusionConfig, autoencoder: Autoencoder, denoiser: Denoiser, perceptual: Encoder, targets: Sequence[str]
) -> Guidance:
    def guidance(images: Tensor, originals: Tensor, texts: Tensor) -> dict[str, Tensor]:
        latents, t = autoencoder.encode(images), torch.randint(config.timesteps[0], config.timesteps[1] + 1, [1])
        noise, alpha_bar = torch.randn_like(latents), float(denoiser.schedule.alpha_bar[t])
        with torch.no_grad():
            both = denoiser.schedule.add_noise(
                torch.cat([latents, autoencoder.encode(originals)]), noise.repeat(2, 1, 1, 1), t
            )
            wanted = [targets[index] for index in texts.tolist()] * 2
            after, before = denoiser.guided_noise(both, t, wanted, None, config.guidance).chunk(2)
        toward_text = score_gradient(after, noise, alpha_bar)
        toward_source = config.direction_weight * score_gradient(after, before, alpha_bar)
        return {
            "distillation": with_gradient(latents, toward_text),
            "direction": with_gradient(latents, toward_source),
            "perceptual": config.perceptual_weight * perceptual.distance(images, originals).mean(),
        }

    return guidance
