"""Stage 5: the target set, by specialized-to-general sampling."""

from functools import cache

from podia.config import Config
from podia.models.depth import depth_from_pictures
from podia.models.diffusion.autoencoder import Autoencoder
from podia.models.diffusion.denoiser import Denoiser, Schedule
from podia.models.diffusion.sampler import HandoverConfig, Translator
from podia.models.images import from_bytes, stack_pictures, to_pictures
from podia.models.seeding import row_streams
from podia.storage.manifest import Figures
from podia.storage.shards import Row
from podia.tasks.job import Job
from podia.tasks.references import Model, Output
from podia.tasks.render import RowCount
from podia.tasks.stage import stage


class SynthesizeConfig(Config):
    count: RowCount = 1000
    sampling: HandoverConfig = HandoverConfig()
    seed: int = 0


@stage(version=1)
def synthesize(
    job: Job, config: SynthesizeConfig, texts: list[str], sources: Output, depths: Output, ppd: Output, general: Model
) -> Figures:
    """Translates each source image, keeping its camera. Several texts take turns, which debiases the set."""

    @cache
    def translator() -> Translator:
        with job.store.local_copy(ppd.files) as folder:
            specialised = Denoiser.load(folder, texts, job.device)
        autoencoder = Autoencoder.for_unet(general.path, job.device)
        return Translator(autoencoder, Denoiser.load(general.path, texts, job.device), config.sampling, specialised)

    def make(ids: range, rows: list[Row], depth_rows: list[Row]) -> list[Row]:
        turns = [texts[row % len(texts)] for row in ids]
        images = from_bytes(stack_pictures(row["image"] for row in rows))
        depth = depth_from_pictures([row["depth"] for row in depth_rows])
        targets = to_pictures(translator()(images, turns, row_streams(config.seed, "target", ids), depth))
        return [
            {"image": target, "text": text, "yaw": row["yaw"], "pitch": row["pitch"], "camera": row["camera"]}
            for target, text, row in zip(targets, turns, rows, strict=True)
        ]

    job.make_rows(config.count, job.batch.diffusion, make, sources=sources, depths=depths)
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
