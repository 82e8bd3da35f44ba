"""Batches of images with their poses, for measuring: a generator's renders, or a sample of a target set."""

from collections.abc import Iterable, Iterator
from itertools import chain

import torch
from torch import Tensor

from podia.models.cameras import PoseRange
from podia.models.encoders import load_encoder
from podia.models.files import Snapshot
from podia.models.metrics.pose import PoseProbe
from podia.models.radiance import Generator3D
from podia.models.seeding import stream
from podia.models.views import render_seeds
from podia.storage.shards import SHARD_ROWS, Row
from podia.tasks.job import Job
from podia.tasks.references import Model, Output

Shots = Iterator[tuple[Tensor, Tensor]]  # batches of images [N, 3, R, R], with their true yaw and pitch [N, 2]


def random_shots(
    job: Job, generator: Generator3D, poses: PoseRange, count: int, truncation: float, purpose: str = ""
) -> Shots:
    angles = torch.stack(poses.angles(torch.rand(count, 2, generator=stream("evaluate", purpose))), 1)
    return shots_from(job, generator, generator.config.rig.cameras(*angles.T), angles, truncation, purpose)


def shots_from(
    job: Job, generator: Generator3D, cameras: Tensor, angles: Tensor, truncation: float, purpose: str = ""
) -> Shots:
    """Seeds 0 to N - 1, each from its camera [N, 25]."""
    seeds = range(len(cameras))

    def shoot(part: slice) -> tuple[Tensor, Tensor]:
        return render_seeds(generator, seeds[part], cameras[part], truncation).float().clamp(-1, 1), angles[part]

    with job.progress(f"{job.spec.stage} ({purpose or 'renders'})", len(seeds)) as report:
        done = 0
        for images, chosen in job.batch("render").over(len(seeds), shoot):
            yield images, chosen
            report(done := done + len(images))


def sample_rows(job: Job, dataset: Output, count: int) -> Iterator[list[Row]]:
    """Batches of about `count` rows in all, from shards spread over a dataset, which may be sorted by kind."""
    names, size = sorted(dataset.files), job.batch("depth").size
    wanted = min(len(names), -(-count // SHARD_ROWS))
    chosen = [names[index * len(names) // wanted] for index in range(wanted)]
    for rows in job.read({name: dataset.files[name] for name in chosen}):
        yield from (rows[start : start + size] for start in range(0, len(rows), size))


def fit_probe(job: Job, encoder: Model, generators: Iterable[Model], poses: PoseRange, count: int) -> PoseProbe:
    networks = (Snapshot(model.path).generator(job.device) for model in generators)
    examples = chain.from_iterable(random_shots(job, network, poses, count, 1, "probe") for network in networks)
    return PoseProbe(load_encoder(encoder.path, job.device), examples)
