"""A contact sheet, a turntable and meshes."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
from PIL.Image import Image
from pydantic import Field, PositiveInt

from podia.config import Config, Probability, Seed
from podia.models.cameras import PoseRange
from podia.models.files import Snapshot
from podia.models.images import contact_sheet
from podia.models.mesh import MeshConfig, NoSurfaceError
from podia.models.mesh_files import save_mesh
from podia.models.paint import finished_mesh
from podia.models.video import cell, write_video
from podia.models.views import TRUNCATION, Subject
from podia.storage.manifest import Figures
from podia.tasks.job import TILE, Job
from podia.tasks.progress import log
from podia.tasks.references import Model, Output
from podia.tasks.stage import stage

TURN_SECONDS = 3
TURNING_SEEDS = 6
SHOWN_FRAMES = 12  # in the UI, whose database holds them
LARGEST_FRAME_TILE = 256


class ExportConfig(Config):
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=64)] = (0, 1, 2, 3)
    frames: Annotated[PositiveInt, Field(le=300)] = 36
    truncation: Probability = TRUNCATION
    mesh: MeshConfig = MeshConfig()


@stage(version=3)
def export(job: Job, config: ExportConfig, poses: PoseRange, adapted: Output | Model, generator: Model) -> Figures:
    """Shows each seed before and after adaptation, over the poses that were trained, and meshes it."""
    with job.folder_of(adapted) as folder:
        source, result = Snapshot(generator.path).generator(job.device), Snapshot(folder).generator(job.device)
    rig, tile = result.config.rig, max(TILE, result.config.resolution)
    sweep = rig.cameras(poses.yaw * torch.linspace(-1, 1, 5))
    orbit = torch.stack(poses.orbit(config.frames), 1).tolist()
    sheet, columns, problems = [], [], []
    with job.progress("export", len(config.seeds)) as report:
        for done, seed in enumerate(config.seeds):
            report(done)
            before, after = (Subject.of_seed(network, seed, config.truncation) for network in (source, result))
            sheet.append([*before.pictures(rig.cameras()), *after.pictures(sweep), *after.shapes(sweep[[0, -1]])])
            if done < TURNING_SEEDS:
                columns.append([cell([before, after], yaw, pitch, TILE) for yaw, pitch in orbit])
            try:
                save_mesh(finished_mesh(after, config.mesh), job.folder / f"seed{seed:04d}.glb", rig)
            except NoSurfaceError as error:
                problems.append(f"Seed {seed} has no mesh. {error} Set export.mesh.level within that range.")
                log.warning("%s", problems[-1])
    contact_sheet(sheet, tile).save(job.folder / "contact-sheet.png")
    write_video(
        _frames(columns, min(tile, LARGEST_FRAME_TILE)), job.folder / "turntable.gif", config.frames / TURN_SECONDS
    )
    first, *rest = _frames([column[:: math.ceil(config.frames / SHOWN_FRAMES)] for column in columns[:3]], 96)
    pause = 1000 * TURN_SECONDS // (1 + len(rest))
    first.save(job.folder / "preview-turntable.webp", save_all=True, append_images=rest, loop=0, duration=pause)
    job.show(*sheet[:4])
    return {"meshes": len(config.seeds) - len(problems), "problems": problems}


def _frames(columns: Sequence[Sequence[Sequence[Image]]], tile: int) -> Iterator[Image]:
    """`columns` holds pictures by seed, frame and row."""
    return (contact_sheet([*zip(*frame, strict=True)], tile) for frame in zip(*columns, strict=True))
