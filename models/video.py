"""Films of generators. Frames are made as the encoder takes them, so length costs no memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain, repeat
from pathlib import Path
from typing import Annotated

import av
import numpy as np
import torch
from PIL.Image import Image
from pydantic import Field
from scipy.interpolate import CubicSpline
from torch import Tensor

from podia.config import Config
from podia.models.cameras import PoseRange
from podia.models.images import contact_sheet
from podia.models.radiance import Generator3D
from podia.models.views import Subject

SMALLEST_TILE, LARGEST_SIDE = 128, 4096  # pixels
LARGEST_SHAPE = 256  # pixels

Cast = list[list[Subject]]  # for each identity, its subject in each generator


class VideoConfig(Config):
    poses: PoseRange = PoseRange()
    frames: Annotated[int, Field(ge=1, le=100_000)] = 120
    fps: Annotated[float, Field(ge=1, le=120)] = 25.0
    interpolate: bool = False
    shape: bool = False


def film(
    generators: Sequence[Generator3D],
    seeds: Sequence[int],
    truncation: float,
    config: VideoConfig,
    report: Callable[[int], None],
) -> Iterator[Image]:
    if config.interpolate:
        casts = _morphs(generators, seeds, truncation, config.frames)
    else:
        casts = repeat([[Subject.of_seed(each, seed, truncation) for each in generators] for seed in seeds])
    tile = max(SMALLEST_TILE, generators[-1].config.resolution)
    for done, (yaw, pitch, cast) in enumerate(zip(*config.poses.orbit(config.frames), casts, strict=False)):
        report(done)
        yield grid([cell(subjects, yaw, pitch, tile * config.shape) for subjects in cast], tile)


def _morphs(generators: Sequence[Generator3D], seeds: Sequence[int], truncation: float, frames: int) -> Iterator[Cast]:
    """One identity that passes smoothly through every seed, and back to the first."""
    with torch.no_grad():
        stops = [each.styles(each.latents(seeds), truncation=truncation).cpu() for each in generators]
    paths = [
        CubicSpline(np.linspace(0, frames, len(ws) + 1), torch.cat([ws, ws[:1]]), bc_type="periodic") for ws in stops
    ]
    for frame in range(frames):
        styles = (torch.from_numpy(path([frame])).float() for path in paths)
        yield [[Subject(each, ws.to(each.device)) for each, ws in zip(generators, styles, strict=True)]]


def cell(subjects: Sequence[Subject], yaw: Tensor | float, pitch: Tensor | float, shape: int = 0) -> list[Image]:
    """One identity in each generator, and then the last one's geometry at `shape` pixels, if that is not 0."""
    cameras = [subject.generator.config.rig.cameras(yaw, pitch) for subject in subjects]
    pictures = [next(subject.pictures(camera)) for subject, camera in zip(subjects, cameras, strict=True)]
    return [*pictures, *(subjects[-1].shapes(cameras[-1], min(shape, LARGEST_SHAPE)) if shape else ())]


def grid(cells: Sequence[Sequence[Image]], tile: int) -> Image:
    """Cells side by side, in rows that make the whole about as wide as it is high."""
    across = math.ceil(math.sqrt(len(cells) / len(cells[0])))
    rows = [[*chain(*cells[start : start + across])] for start in range(0, len(cells), across)]
    fitting = min(tile, LARGEST_SIDE // max(len(rows), len(rows[0])))
    return contact_sheet(rows, fitting // 2 * 2)  # H.264 needs even sides


def write_video(frames: Iterable[Image], path: Path, fps: float) -> None:
    """The format follows the suffix."""
    rate = Fraction(fps).limit_denominator(100)
    with av.open(path, "w", form := path.suffix[1:].lower()) as film:
        is_gif = form == "gif"
        stream = film.add_stream("gif", rate) if is_gif else film.add_stream("h264", rate, {"crf": "18"})
        assert isinstance(stream, av.VideoStream)
        stream.pix_fmt = "pal8" if is_gif else "yuv420p"
        for number, picture in enumerate(frames):
            if not number:
                stream.width, stream.height = picture.size
            frame = _with_palette(picture) if is_gif else av.VideoFrame.from_image(picture)
            frame.pts = number
            film.mux(stream.encode(frame))
        film.mux(stream.encode())


def _with_palette(picture: Image) -> av.VideoFrame:
    indexed, palette = picture.quantize(), np.full((256, 4), 255, np.uint8)
    colours = np.reshape(indexed.getpalette() or [], (-1, 3))
    palette[: len(colours), 1:] = colours
    return av.VideoFrame.from_ndarray((np.asarray(indexed), palette), "pal8")  # type: ignore[arg-type]
