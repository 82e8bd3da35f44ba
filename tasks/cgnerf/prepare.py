"""From pictures to examples: their split, and the vectors of their conditions."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Annotated

import torch
from pydantic import Field

from podia.config import Config
from podia.errors import InputError
from podia.models.cgnerf import splits
from podia.models.cgnerf.conditions import FORMS, Condition, both_ways
from podia.models.cgnerf.training import Examples
from podia.models.encoders import Clip, load_encoder
from podia.models.images import from_bytes, to_pictures
from podia.models.mini.photos import KIND_NAMES, photograph
from podia.models.mini.species import TRAITS
from podia.models.mini.world import POSES
from podia.models.seeding import row_streams
from podia.storage.manifest import Figures
from podia.storage.shards import Row, rows_of
from podia.tasks.job import SHOWN, Job, pixels_of
from podia.tasks.references import Model, Output
from podia.tasks.render import RowCount
from podia.tasks.stage import stage

SPLIT = "split.json"


class WorldConfig(Config):
    count: RowCount = 3600


class SplitConfig(Config):
    held_out: Annotated[float, Field(gt=0, le=0.4)] = 0.1
    """The share for validation, and again for the test."""
    seed: int = 0


class ConditionsConfig(Config):
    kinds: Annotated[tuple[Condition, ...], Field(min_length=1)] = ("color",)
    """Each example takes one of these at random."""
    symmetric: bool = False
    """Average a picture's vector with its mirror image's, for an encoder that would give its pose away."""


@stage(version=1, split="shards")
def world(job: Job, config: WorldConfig) -> Figures:
    """Photographs every kind of head in the mini world, with captions and cameras."""

    def make(ids: range) -> Iterator[Row]:
        draws = torch.stack([torch.randn(TRAITS + 2, generator=stream) for stream in row_streams(0, "world", ids)])
        kinds, (yaw, pitch) = torch.tensor(ids) % len(KIND_NAMES), POSES.angles(torch.special.ndtr(draws[:, -2:]))
        photos, rows = photograph(kinds, draws[:, :TRAITS], yaw, pitch), torch.arange(len(ids))
        pose = {"yaw": yaw.tolist(), "pitch": pitch.tolist(), "camera": photos.cameras(rows).tolist()}
        return rows_of(image=to_pictures(photos.images(rows)), text=[KIND_NAMES[kind] for kind in kinds], **pose)

    job.make_rows(config.count, "depth", make)
    job.show(job.first_pictures(job.shards))
    return {"images": config.count}


@stage(version=1)
def split(job: Job, config: SplitConfig, pictures: Output, needs_text: bool) -> Figures:
    """Drops copies, and sets aside the validation and test sets."""
    small, groups = [], []
    for rows in job.read(pictures.files):
        if needs_text and (bare := next((row for row in rows if not row.get("text")), None)):
            raise InputError(f"The text condition needs captions, and {bare.get('name', 'a picture')!r} has none.")
        small.append(splits.thumbnails(pixels_of(rows, 4 * splits.THUMBNAIL)).to(job.device))
        groups += [row.get("group", "") for row in rows]
    kept = splits.first_copies(torch.cat(small))
    sets = splits.split(kept, groups, config.held_out, config.seed)
    (job.folder / SPLIT).write_text(json.dumps(sets), encoding="utf-8")
    return {name: len(rows) for name, rows in sets.items()} | {"copies": len(groups) - len(kept)}


@stage(version=1, split="shards")
@torch.no_grad()
def conditions(job: Job, config: ConditionsConfig, size: int, pictures: Output, encoder: Model) -> Figures:
    """Encodes each picture in each of its forms."""
    network = cache(lambda: load_encoder(encoder.path, job.device))
    forms = {kind: FORMS[kind] for kind in config.kinds if kind in FORMS} or {"color": FORMS["color"]}

    def vectors(images: torch.Tensor) -> list[list[float]]:
        seen = network().embed(images)
        return (both_ways(seen, network().embed(images.flip(3))) if config.symmetric else seen).tolist()

    def make(ids: range, rows: list[Row]) -> Iterator[Row]:
        images = job.images(rows, size)
        return rows_of(**{kind: vectors(form(images)) for kind, form in forms.items()})

    job.make_rows(pictures.row_count, "depth", make, pictures=pictures)
    if shown := [{"image": picture} for picture in job.first_pictures(pictures.files)[:SHOWN]]:
        job.show(*(to_pictures(form(from_bytes(pixels_of(shown, size)))) for form in forms.values()))
    return {"images": pictures.row_count}


def read_examples(
    job: Job,
    name: str,
    size: int,
    kinds: tuple[Condition, ...],
    pictures: Output,
    sets: Output,
    vectors: Output,
    encoder: Model,
) -> Examples:
    """One of the three sets, in memory."""
    wanted = set(json.loads(job.store.read(sets.files[SPLIT]))[name])
    pixels, columns, texts, angles = [], [], [], []
    for rows, encoded in zip(job.read(pictures.files), job.read(vectors.files), strict=True):
        if chosen := [row for row in rows if row["row"] in wanted]:
            pixels.append(pixels_of(chosen, size))
            own = [row for row in encoded if row["row"] in wanted]
            columns.append({kind: torch.tensor([row[kind] for row in own]) for kind in FORMS if kind in own[0]})
            texts += [row.get("text", "").splitlines() for row in chosen]
            angles += [[row["yaw"], row["pitch"]] for row in chosen if "yaw" in row]
    clip = Clip(encoder.path, job.device) if "text" in kinds else None
    return Examples(
        pixels=torch.cat(pixels),
        vectors={kind: torch.cat([part[kind] for part in columns]) for kind in columns[0]},
        captions=[clip.tokenize(lines) for lines in texts] if clip else [],
        angles=torch.tensor(angles) if angles else None,
        clip=clip,
    )
