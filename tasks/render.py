"""Source images and their cameras."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Annotated

import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from podia.config import Config, Probability
from podia.models.cameras import PoseRange
from podia.models.eg3d.generator import Generator
from podia.models.files import Snapshot
from podia.models.images import usable_pictures
from podia.models.seeding import derive_seed, row_streams
from podia.models.views import TRUNCATION, render_seeds
from podia.storage.manifest import Figures
from podia.storage.shards import Row, rows_of
from podia.tasks.job import Job
from podia.tasks.references import Model
from podia.tasks.stage import stage

RowCount = Annotated[int, Field(ge=1, le=100_000)]


class RenderConfig(Config):
    count: RowCount = 3000
    poses: PoseRange = PoseRange()
    truncation: Probability = TRUNCATION
    seed: int = 0


@stage(version=1, split="shards")
def render(job: Job, config: RenderConfig, generator: Model) -> Figures:
    """Renders random identities at random poses."""
    network = cache(lambda: Snapshot(generator.path).generator(job.device))

    def make(ids: range) -> Iterator[Row]:
        streams = row_streams(config.seed, "pose", ids)
        yaw, pitch = config.poses.angles(torch.stack([torch.rand(2, generator=stream) for stream in streams]))
        cameras, seeds = network().config.rig.cameras(yaw, pitch), identity_seeds(config.seed, "source", ids)
        pictures = portraits(network(), seeds, cameras, config.truncation)
        return rows_of(image=pictures, seed=seeds, yaw=yaw.tolist(), pitch=pitch.tolist(), camera=cameras.tolist())

    job.make_rows(config.count, "render", make)
    job.show(job.first_pictures(job.shards))
    return {"images": config.count}


def identity_seeds(seed: int, purpose: str, ids: Iterable[int]) -> list[int]:
    """Seeds as `podia render` takes them."""
    return [derive_seed(seed, purpose, row) % 2**32 for row in ids]


def portraits(generator: Generator, seeds: Sequence[int], cameras: Tensor, truncation: float) -> Iterator[Image.Image]:
    return usable_pictures(render_seeds(generator, seeds, cameras, truncation), "The generator")
