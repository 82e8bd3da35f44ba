"""Stage 5: the target set, by specialized-to-general sampling."""

from collections.abc import Iterator
from functools import cache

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


@stage(version=1, split="shards")
def synthesize(
    job: Job, config: SynthesizeConfig, texts: list[str], sources: Output, depths: Output, ppd: Output, general: Model
) -> Figures:
    """Translates each source image, keeping its camera. Several texts take turns, which debiases the set."""

    @cache
    def translator() -> Translator:
        needed = {name: file for name, file in ppd.files.items() if name.partition("/")[0] in DENOISER_PARTS}
        with job.store.local_copy(needed) as folder:
            specialised = Denoiser.load(folder, texts, job.device)
        autoencoder = Autoencoder.for_unet(general.path, job.device)
        return Translator(autoencoder, Denoiser.load(general.path, texts, job.device), config.sampling, specialised)

    def make(ids: range, rows: list[Row], depth_rows: list[Row]) -> Iterator[Row]:
        turns = [texts[row % len(texts)] for row in ids]
        depth = depth_from_pictures([row["depth"] for row in depth_rows])
        targets = translator()(job.images(rows), turns, row_streams(config.seed, "target", ids), depth)
        pose = {name: [row[name] for row in rows] for name in ("yaw", "pitch", "camera")}
        return rows_of(image=usable_pictures(targets, "The diffusion model"), text=turns, **pose)

    job.make_rows(config.count, "diffusion", make, sources=sources, depths=depths)
    job.show(job.first_pictures(sources.files)[: config.count], job.first_pictures(job.shards))
    schedule = Schedule.load(general.path)
    timesteps = config.sampling.timesteps(schedule)
    specialised = [t for t in timesteps if config.sampling.is_specialised(t, schedule)]
    return {
        "images": config.count,
        "texts": texts,
        "ppd_timesteps": specialised,
        "sd_timesteps": timesteps[len(specialised) :],
    }
