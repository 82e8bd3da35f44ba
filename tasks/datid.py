"""DATID-3D's filtering of the target set, and the model that it needs for that."""

from collections.abc import Iterator
from functools import cache

import torch
from pydantic import PositiveFloat

from podia.config import Config
from podia.models.baselines.filters import FilterConfig
from podia.models.cameras import PoseRange
from podia.models.diffusion.autoencoder import Autoencoder
from podia.models.diffusion.denoiser import Denoiser
from podia.models.diffusion.folders import DENOISER_PARTS
from podia.models.diffusion.ppd import PpdConfig
from podia.models.diffusion.sampler import HandoverConfig, Translator
from podia.models.encoders import Clip
from podia.models.metrics.pose import PoseProbe
from podia.models.seeding import row_streams
from podia.storage.manifest import Figures
from podia.storage.shards import Row, rows_of
from podia.tasks.job import SHOWN, Job
from podia.tasks.progress import log
from podia.tasks.references import Model, Output
from podia.tasks.shots import fit_probe
from podia.tasks.stage import stage
from podia.tasks.synthesize import SynthesizeConfig
from podia.tasks.tuning import encode, tune


class ReconstructorConfig(PpdConfig):
    epochs: PositiveFloat = 1.0
    token: str = "sks"


class DatidConfig(Config):
    synthesize: SynthesizeConfig = SynthesizeConfig(
        count=3000, sampling=HandoverConfig(steps=50, return_step=700, guidance=8, eta=0)
    )
    reconstructor: ReconstructorConfig = ReconstructorConfig()
    filter: FilterConfig = FilterConfig()


@stage(version=1, split="ranks")
def reconstructor(job: Job, config: ReconstructorConfig, text: str, sources: Output, general: Model) -> Figures:
    """Tunes the general model on the source images, so that it can turn any target back into one."""
    autoencoder = Autoencoder.for_unet(general.path, job.device)
    return tune(job, config, encode(job, autoencoder, sources, None, text), general.path, autoencoder, general)


@stage(version=1, name="filter")
@torch.no_grad()
def filter_targets(
    job: Job,
    config: FilterConfig,
    poses: PoseRange,
    probe_count: int,
    text: str,
    targets: Output,
    sources: Output,
    restorer: Output,
    general: Model,
    generator: Model,
    clip: Model,
    pose: Model,
) -> Figures:
    """Keeps the targets that match their text, and whose reconstruction has the source's pose."""

    @cache
    def judges() -> tuple[Clip, Translator, PoseProbe]:
        with job.folder_of(restorer, DENOISER_PARTS) as folder:
            denoiser = Denoiser.load(folder, [text], job.device)
        translator = Translator(Autoencoder.for_unet(general.path, job.device), denoiser, config.sampling)
        return Clip(clip.path, job.device), translator, fit_probe(job, pose, [generator], poses, probe_count)

    def score(ids: range, rows: list[Row], source_rows: list[Row]) -> Iterator[Row]:
        (reader, translator, probe), images = judges(), job.images(rows)
        cosines = (reader.embed(images) * reader.embed_texts([row["text"] for row in rows])).sum(1)
        restored = translator(images, [text] * len(rows), row_streams(config.seed, "reconstruction", ids))
        turned = (probe(restored.clamp(-1, 1)) - probe(job.images(source_rows))).square().sum(1)
        return rows_of(clip=(1 - cosines).tolist(), pose=turned.tolist())

    scored = job.make_rows(targets.row_count, "diffusion", score, "scores", targets=targets, sources=sources)
    distances = torch.tensor([[row["clip"], row["pose"]] for rows in job.read(scored.files) for row in rows]).T
    excess = config.excess(*distances)
    wanted, passed = set(config.kept(excess)), int((excess <= 1).sum())
    if passed < len(wanted):
        log.warning("Only %d targets pass both filters, so the %d nearest to passing are kept.", passed, len(wanted))
    kept = [row for rows in job.read(targets.files) for row in rows if row["row"] in wanted]
    job.shards.clear()  # the scores are no part of the target set
    job.make_rows(len(kept), "depth", lambda ids: [kept[n] | {"row": n, "source_row": kept[n]["row"]} for n in ids])
    dropped = [row["image"] for row in next(job.read(targets.files)) if row["row"] not in wanted]
    job.show(job.first_pictures(job.shards), dropped[:SHOWN])
    return {
        "images": len(kept),
        "failed_clip": int((distances[0] > config.clip_distance).sum()),
        "failed_pose": int((distances[1] > config.pose_distance).sum()),
        "median_clip_distance": round(float(distances[0].median()), 3),
        "median_pose_distance": round(float(distances[1].median()), 1),
    }
