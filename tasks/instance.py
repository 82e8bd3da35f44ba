"""DATID-3D's instance selection: a diffusion model learns one picture's look under a new word."""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat

from podia.models.diffusion.autoencoder import Autoencoder
from podia.models.diffusion.ppd import PpdConfig
from podia.storage.manifest import Figures
from podia.tasks.job import SHOWN, Job
from podia.tasks.references import Model, Output
from podia.tasks.stage import stage
from podia.tasks.tuning import encode, tune


class InstanceConfig(PpdConfig):
    pick: Annotated[int, Field(ge=1, le=SHOWN)] | None = None
    """A target in the preview, counted from the left."""
    count: Annotated[int, Field(ge=SHOWN, le=10_000)] = 200
    """Targets under the plain text, which keep the model's prior."""
    token: Annotated[str, Field(min_length=1)] = "sks"
    epochs: PositiveFloat = 4.0

    def text(self, texts: list[str]) -> str:
        """The picked target's, with the new word."""
        return f"{texts[((self.pick or 1) - 1) % len(texts)]} {self.token}"


@stage(version=1, split="ranks")
def tune_general(
    job: Job,
    config: InstanceConfig,
    text: str,
    candidates: Output,
    depths: Output | None,
    model: Model | Output,
    general: Model,
) -> Figures:
    """Trains on the picked target and its mirror image under `text`, and as often on the others under their own."""
    assert config.pick
    autoencoder, row = Autoencoder.for_unet(general.path, job.device), config.pick - 1
    prior = encode(job, autoencoder, candidates, depths)
    picked, sides = job.images(next(job.read(candidates.files))[row : row + 1]), torch.arange(len(prior.texts)) % 2
    both = replace(
        prior,
        latents=torch.cat([prior.latents, autoencoder.encode(torch.cat([picked, picked.flip(3)])).cpu()[sides]]),
        texts=prior.texts + [text] * len(sides),
        sources=torch.cat([prior.sources, len(prior.depths) + sides]),
        depths=torch.cat([prior.depths, prior.depths[[row]], prior.depths[[row]].flip(3)]),
    )
    with job.folder_of(model) as folder:
        return tune(job, config, both, folder, autoencoder, general)


tune_guide = tune_general.named("tune-guide")
