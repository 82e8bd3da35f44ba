"""CG-NeRF's commands."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

import podia
from podia.cli.generators import parse_seeds
from podia.cli.options import (
    Device,
    DryRun,
    Force,
    Json,
    OutFolder,
    Overwrite,
    Seeds,
    Setup,
    Texts,
    app,
    records,
    report,
    table,
)
from podia.errors import InputError

ModelName = Annotated[str, Parameter(help="A model that `podia cgnerf train` saved, or mini.")]
EncoderName = Annotated[str | None, Parameter(help="Where the model's encoder is, if it has moved since training.")]

app.command(cgnerf := App(name="cgnerf", help="3D-aware images from a photo, a sketch or a sentence.", sort_key=15))


@dataclass(frozen=True, kw_only=True)
class CgNerfSetup(Setup):
    preset: Annotated[str, Parameter(help="celeba-hq, cats or cub-200 (which need a GPU), or mini.")] = "celeba-hq"


@cgnerf.command(sort_key=0)
def train(
    data: str,
    /,
    *,
    condition: Texts = (),
    group: str | None = None,
    setup: CgNerfSetup = CgNerfSetup(),
    force: Force = (),
    dry_run: DryRun = False,
    out: str | None = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Train a model. Run it again to resume.

    Args:
        data: A folder or zip of pictures, a dataset's URI, a run's id or prompt for its targets, or mini.
        condition: color, grayscale, sketch, lowres or text; repeat it. By default the preset's.
        group: A column of metadata.csv, or "folder". Each of its values stays within one split.
        out: A folder to copy the model to.
    """
    result = podia.train_cgnerf(
        data,
        conditions=condition,
        group=group,
        force=force,
        dry_run=dry_run,
        out=out,
        overwrite=overwrite,
        **setup.keywords(),
    )
    rows: list[tuple[str, str]] = [(stage.name, stage.status) for stage in result.stages]
    rows += [(name, place) for name, place in (("model", result.model), ("preview", result.preview)) if place]
    report(json, result.model_dump(mode="json"), [*table(rows), *records(result.metrics)])


@cgnerf.command(sort_key=1)
def sample(
    model: ModelName,
    /,
    *,
    out: OutFolder,
    text: str | None = None,
    image: Path | None = None,
    form: Annotated[str, Parameter(name="--as")] = "color",
    seeds: Seeds = "0-3",
    hold: str | None = None,
    views: int = 5,
    yaw: float = 30.0,
    encoder: EncoderName = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Make views and variations of one condition, and a generator for render, video and mesh.

    Args:
        text: A sentence.
        image: A picture.
        form: How to take the picture: color, grayscale, sketch or lowres.
        hold: shape or appearance: every seed takes that code from the first.
        views: How many for each seed.
        yaw: Degrees to each side.
    """
    paths = podia.sample_cgnerf(
        model,
        out,
        text=text,
        image=image,
        form=form,
        seeds=parse_seeds(seeds),
        hold=hold,
        views=views,
        yaw=yaw,
        encoder=encoder,
        device=device,
    )
    report(json, {"files": paths}, paths)


@cgnerf.command(sort_key=2)
def edit(
    model: ModelName,
    /,
    *,
    image: Path,
    paste: Path,
    region: str,
    out: OutFolder,
    seeds: Seeds = "0-3",
    encoder: EncoderName = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Paste a region of one sketch into another, and sample from the result.

    Args:
        image: A sketch, or a photo to make one of.
        paste: The same, to take the region from.
        region: Left, top, right and bottom, from 0 to 1, such as 0.2,0.3,0.8,0.5.
    """
    try:
        edges = [float(edge) for edge in region.split(",")]
    except ValueError as error:
        raise InputError(f"Cannot read the region {region!r}. Give four numbers, such as 0.2,0.3,0.8,0.5.") from error
    paths = podia.edit_cgnerf(model, image, paste, edges, out, seeds=parse_seeds(seeds), encoder=encoder, device=device)
    report(json, {"files": paths}, paths)
