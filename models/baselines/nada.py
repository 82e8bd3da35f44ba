"""StyleGAN-NADA's directional loss (S3), and HyperDomainNet, which adds the in-domain angle loss (S4)."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from podia.models.baselines.guided import Guidance, GuidedConfig
from podia.models.diffusion.prompts import Template
from podia.models.eg3d.finetune import Beta
from podia.models.encoders import Clip

TEMPLATES = tuple(
    f"{{}}{ending}"
    for ending in ("", ", close up", ", blurred", ", cropped", ", dimly lit", ", brightly lit", ", low resolution")
)


class NadaConfig(GuidedConfig):
    batch: PositiveInt = 2
    learning_rate: PositiveFloat = 0.0016
    angle_weight: NonNegativeFloat = 0.0
    templates: Annotated[tuple[Template, ...], Field(min_length=1)] = TEMPLATES
    """The direction between two texts is averaged over these."""


class HyperDomainNetConfig(NadaConfig):
    batch: Annotated[int, Field(ge=2)] = 8
    learning_rate: PositiveFloat = 0.02
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    angle_weight: NonNegativeFloat = 0.5


def directional_loss(after: Tensor, before: Tensor, direction: Tensor) -> Tensor:
    """Equation S3, on unit vectors [N, D]. The images start out equal, and a smaller `eps` would then swamp Adam."""
    return 1 - (normalize(after - before, eps=0.05) * direction).sum(1).mean()


def angle_loss(after: Tensor, before: Tensor) -> Tensor:
    """Equation S4, as a mean over the pairs."""
    return (after @ after.T - before @ before.T).triu(1).square().sum() / max(1, len(after) * (len(after) - 1) // 2)


def text_directions(clip: Clip, source: str, targets: Sequence[str], templates: Sequence[str]) -> Tensor:
    """Unit vectors [len(targets), D]."""
    means = [clip.embed_texts([form.replace("{}", text) for form in templates]).mean(0) for text in (source, *targets)]
    return normalize(torch.stack(means[1:]) - means[0])


def clip_guidance(config: NadaConfig, clips: Sequence[Clip], source: str, targets: Sequence[str]) -> Guidance:
    directions = [text_directions(clip, source, targets, config.templates) for clip in clips]

    def guidance(images: Tensor, originals: Tensor, texts: Tensor) -> dict[str, Tensor]:
        seen = [(clip.embed(images), clip.embed(originals)) for clip in clips]
        direction = [directional_loss(*pair, toward[texts]) for pair, toward in zip(seen, directions, strict=True)]
        losses = {"direction": torch.stack(direction).sum()}
        if config.angle_weight:
            losses["angle"] = config.angle_weight * torch.stack([angle_loss(*pair) for pair in seen]).sum()
        return losses

    return guidance
