"""The target set, by specialized-to-general sampling."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Self

from podia.config import Config
from podia.models.depth import depth_from_pictures
from podia.models.diffusion.autoencoder import Autoencoder
from podia.models.diffusion.denoiser import Denoiser, Schedule
from podia.models.diffusion.folders import DENOISER_PARTS
from podia.models.diffusion.sampler import HandoverConfig, Translator
from podia.models.images import usable_pictures
from podia.models.seeding import row_streams
from podia.storage.manifest import Figures
from podia.storage.shards import Row, rows_of
from podia.tasks.job import Job
from podia.tasks.references import Model, Output
from podia.tasks.render import RowCount
from podia.tasks.stage import stage


class SynthesizeConfig(Config):
    count: RowCount = 1000
    sampling: HandoverConfig = HandoverConfig()
    seed: int = 0

    def with_eta(self, eta: float | None) -> Self:
        sampling = self.sampling.model_copy(update={} if eta is None else {"eta": float(eta)})
        return self.model_copy(update={"sampling": sampling})


@stage(version=1, split="shards")
def synthesize(
    job: Job,
    config: SynthesizeConfig,
    texts: list[str],
    sources: Output,
    depths: Output | None,
    ppd: Output | Model | None,
    general: Output | Model,
) -> Figures:
    """Translates each source image, keeping its camera. Several texts take turns, which debiases the set."""

    @cache
    def translator() -> Translator:
        with job.folder_of(general) as folder:
            plain = Translator(
                Autoencoder.for_unet(folder, job.device), Denoiser.load(folder, texts, job.device), config.sampling
            )
        if not ppd:
            return plain
        with job.folder_of(ppd, DENOISER_PARTS) as folder:
            return replace(plain, specialised=Denoiser.load(folder, texts, job.device))

    def make(ids: range, rows: list[Row], depth_rows: Sequence[Row] = ()) -> Iterator[Row]:
        turns = [texts[row % len(texts)] for row in ids]
        depth = depth_from_pictures([row["depth"] for row in depth_rows]) if depth_rows else None
        targets = translator()(job.images(rows), turns, row_streams(config.seed, "target", ids), depth)
        pose = {name: [row[name] for row in rows] for name in ("yaw", "pitch", "camera")}
        return rows_of(image=usable_pictures(targets, "The diffusion model"), text=turns, **pose)

    job.make_rows(config.count, "diffusion", make, "rows", sources=sources, **({"depths": depths} if depths else {}))
    job.show(job.first_pictures(sources.files)[: config.count], job.first_pictures(job.shards))
    with job.folder_of(general, ["scheduler"]) as folder:
        schedule = Schedule.load(folder)
    timesteps = config.sampling.timesteps(schedule)
    specialised = [t for t in timesteps if config.sampling.is_specialised(t, schedule)]
    return {
        "images": config.count,
        "texts": texts,
        "ppd_timesteps": specialised,
        "sd_timesteps": timesteps[len(specialised) :],
    }


candidates = synthesize.named("candidates")
