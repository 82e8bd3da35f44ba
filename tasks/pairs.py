"""Targets that share a source image's pose but not its shape, by the four strategies of Table S1."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import torch
from pydantic import NonNegativeInt

from podia.config import Config, Probability
from podia.models.diffusion.autoencoder import Autoencoder
from podia.models.diffusion.denoiser import Denoiser
from podia.models.diffusion.sampler import SamplingConfig, Translator
from podia.models.files import Snapshot
from podia.models.images import usable_pictures
from podia.models.seeding import row_streams
from podia.models.views import TRUNCATION
from podia.storage.manifest import Figures
from podia.storage.shards import Row, rows_of
from podia.tasks.job import Job
from podia.tasks.references import Model, Output
from podia.tasks.render import RowCount, identity_seeds, portraits
from podia.tasks.stage import stage


class Domain(Config):
    """What one generator contributes."""

    caption: str
    prompts: tuple[str, ...]
    """Pose-guaranteed prompts, which take turns."""
    translations: NonNegativeInt
    """How many translations each source row gets."""


class PairsConfig(Config):
    count: RowCount = 3000
    """How many source rows get targets."""
    source: Domain
    other: Domain
    sampling: SamplingConfig = SamplingConfig(return_step=700)
    truncation: Probability = TRUNCATION
    seed: int = 0

    @property
    def texts(self) -> list[str]:
        return [text for domain in (self.source, self.other) for text in (domain.caption, *domain.prompts)]


@stage(version=1, split="shards")
def pairs(
    job: Job, config: PairsConfig, sources: Output, generator: Model, other_generator: Model, general: Model
) -> Figures:
    """Makes PPD's training targets. Each has the row id of the source whose depth goes with it."""
    network = cache(lambda path: Snapshot(path).generator(job.device))

    @cache
    def translator() -> Translator:
        autoencoder = Autoencoder.for_unet(general.path, job.device)
        return Translator(autoencoder, Denoiser.load(general.path, config.texts, job.device), config.sampling)

    def new_identities(series: str, model: Model, caption: str, ids: range, rows: list[Row]) -> Iterator[Row]:
        """The same yaw and pitch, but about this generator's own pivot."""
        yaw, pitch = (torch.tensor([row[angle] for row in rows]) for angle in ("yaw", "pitch"))
        maker, seeds = network(model.path), identity_seeds(config.seed, f"pairs/{series}", ids)
        images = portraits(maker, seeds, maker.config.rig.cameras(yaw, pitch), config.truncation)
        return rows_of(image=images, text=[caption] * len(ids))

    def translations(series: str, prompts: Sequence[str], turn: int, ids: range, rows: list[Row]) -> Iterator[Row]:
        texts = [prompts[(row + turn) % len(prompts)] for row in ids]
        originals = job.images(rows)
        images = translator()(originals, texts, row_streams(config.seed, f"pairs/{series}", ids))
        return rows_of(image=usable_pictures(images, "The diffusion model"), text=texts)

    shown = [job.first_pictures(sources.files)]
    for name, model, domain in (("source", generator, config.source), ("other", other_generator, config.other)):
        make = partial(new_identities, name, model, domain.caption)
        made = [job.make_rows(config.count, "render", make, name, sources=sources)]
        originals = sources if name == "source" else made[0]
        for turn in range(domain.translations if domain.prompts else 0):
            series = f"{name}-translation{turn}"
            make = partial(translations, series, domain.prompts, turn)
            made.append(job.make_rows(config.count, "diffusion", make, series, sources=originals))
        shown += [job.first_pictures(dataset.files) for dataset in made[:2]]
    job.show(*shown)
    return {"pairs": sum(shard.rows or 0 for shard in job.shards.values())}
