"""Cameras for pictures that come with none."""

from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from podia.config import Config
from podia.models.cameras import PoseRange
from podia.models.encoders import EncoderSize, load_encoder
from podia.models.files import Snapshot
from podia.models.fit.poses import edge_histograms, find_angles, movement
from podia.models.metrics.pose import PoseProbe
from podia.storage.manifest import Figures
from podia.storage.photos import square
from podia.storage.shards import Row
from podia.tasks.job import SHOWN, Job
from podia.tasks.references import Model, Output
from podia.tasks.shots import random_shots, sample_rows
from podia.tasks.stage import stage

KNOWN_POSES = PoseRange(yaw=35, pitch=10)


class CamerasConfig(Config):
    renders: Annotated[int, Field(ge=2, le=1000)] = 100
    """Of each of the two source generators, on which the probe is fitted."""
    sample: Annotated[int, Field(ge=1, le=100_000)] = 400
    """Pictures that the probe reads."""
    size: EncoderSize = None
    """At which `models.pose` sees them."""


@stage(version=1)
@torch.no_grad()
def cameras(
    job: Job, config: CamerasConfig, pictures: Output, generator: Model, other_generator: Model, pose: Model
) -> Figures:
    """Finds each picture's yaw and pitch, and scales it to the generator's size."""
    networks = [Snapshot(model.path).generator(job.device) for model in (generator, other_generator)]
    rig, size = networks[0].config.rig, networks[0].config.resolution
    known = [[*random_shots(job, network, KNOWN_POSES, config.renders, 1, "probe")] for network in networks]
    probe = PoseProbe(load_encoder(pose.path, job.device, config.size), (shot for shots in known for shot in shots))
    sample, probed = [], []
    for rows in sample_rows(job, pictures, config.sample):
        sample += [row["row"] for row in rows]
        probed.append(probe(job.images(rows, size)))
    edges = torch.cat([edge_histograms(job.images(rows, size)).cpu() for rows in job.read(pictures.files)])
    # The larger of the two, because a muzzle moves more than a flat face.
    angles = find_angles(edges, torch.tensor(sample), torch.cat(probed), max(map(_movement, known)))
    by_yaw = angles[:, 0].argsort()[torch.linspace(0, len(angles) - 1, SHOWN).long()].tolist()

    def make(ids: range, rows: list[Row]) -> Iterator[Row]:
        found = angles[ids.start : ids.stop]
        for row, (yaw, pitch), camera in zip(rows, found.tolist(), rig.cameras(*found.T).tolist(), strict=True):
            yield row | {"image": square(row["image"], size), "yaw": yaw, "pitch": pitch, "camera": camera}

    # Not under the name `pictures`, which keeps the whole set in each shard's key: every angle depends on all of it.
    made = job.make_rows(len(angles), "depth", make, own_rows=pictures)
    shards = made.only(*(range(row, row + 1) for row in by_yaw)).files
    shown = {row["row"]: row["image"] for rows in job.read(shards) for row in rows if row["row"] in by_yaw}
    job.show([shown[row] for row in by_yaw])
    yaw_spread, pitch_spread = angles.std(0, correction=0).tolist()
    return {"images": len(angles), "yaw_spread_deg": round(yaw_spread, 1), "pitch_spread_deg": round(pitch_spread, 1)}


def _movement(shots: list[tuple[Tensor, Tensor]]) -> float:
    edges = torch.cat([edge_histograms(images).cpu() for images, _ in shots])
    return movement(edges, torch.cat([angles[:, 0] for _, angles in shots]))
