"""Stage 7: a contact sheet, a turntable and meshes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
from PIL.Image import Image
from pydantic import Field, PositiveInt

from podia.config import Config, Probability, Seed
from podia.models.cameras import PoseRange
from podia.models.eg3d.files import Snapshot
from podia.models.eg3d.views import TRUNCATION, Subject
from podia.models.images import contact_sheet
from podia.models.mesh import MeshConfig, NoSurfaceError, generator_mesh, save_mesh
from podia.storage.manifest import Figures
from podia.tasks.job import TILE, Job
from podia.tasks.progress import log
from podia.tasks.references import Model, Output
from podia.tasks.stage import stage

TURN_MILLISECONDS = 3000
TURNING_SEEDS = 6
SHOWN_FRAMES = 12  # in the UI, whose database holds them
LARGEST_FRAME_TILE = 256


class ExportConfig(Config):
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=64)] = (0, 1, 2, 3)
    frames: Annotated[PositiveInt, Field(le=300)] = 36
    truncation: Probability = TRUNCATION
    mesh: MeshConfig = MeshConfig()


@stage(version=2)
def export(job: Job, config: ExportConfig, poses: PoseRange, adapted: Output, generator: Model) -> Figures:
    """Shows each seed before and after adaptation, over the poses that were trained, and meshes it."""
    with job.store.local_copy(adapted.files) as folder:
        source, result = Snapshot(generator.path).generator(job.device), Snapshot(folder).generator(job.device)
    rig, tile = result.config.rig, max(TILE, result.config.upsampler.output_resolution)
    sweep, orbit = rig.cameras(poses.yaw * torch.linspace(-1, 1, 5)), rig.cameras(*poses.orbit(config.frames))
    sheet, columns, problems = [], [], []
    with job.progress("export", len(config.seeds)) as report:
        for done, seed in enumerate(config.seeds):
            report(done)
            before, after = Subject(source, seed, config.truncation), Subject(result, seed, config.truncation)
            sheet.append([*before.pictures(rig.cameras()), *after.pictures(sweep), *after.shapes(sweep[[0, -1]])])
            if done < TURNING_SEEDS:
                columns.append([*zip(before.pictures(orbit), after.pictures(orbit), after.shapes(orbit), strict=True)])
            try:
                save_mesh(generator_mesh(after.field, config.mesh), job.folder / f"seed{seed:04d}.glb")
            except NoSurfaceError as error:
                problems.append(f"Seed {seed} has no mesh. {error} Set export.mesh.level within that range.")
                log.warning("%s", problems[-1])
    contact_sheet(sheet, tile).save(job.folder / "contact-sheet.png")
    _save_turntable(columns, min(tile, LARGEST_FRAME_TILE), job.folder / "turntable.gif")
    few = [column[:: math.ceil(config.frames / SHOWN_FRAMES)] for column in columns[:3]]
    _save_turntable(few, 96, job.folder / "preview-turntable.webp")
    job.show(*sheet[:4])
    return {"meshes": len(config.seeds) - len(problems), "problems": problems}


def _save_turntable(columns: Sequence[Sequence[Sequence[Image]]], tile: int, path: Path) -> None:
    """`columns` holds pictures by seed, frame and row."""
    first, *rest = (contact_sheet([*zip(*frame, strict=True)], tile) for frame in zip(*columns, strict=True))
    first.save(path, save_all=True, append_images=rest, loop=0, duration=TURN_MILLISECONDS // (1 + len(rest)))
