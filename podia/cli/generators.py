"""Commands that use a generator."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import podia
from podia.cli.options import (
    Device,
    Flag,
    GeneratorName,
    Json,
    OutFolder,
    Overrides,
    Seeds,
    app,
    report,
    settings_of,
)
from podia.errors import InputError

MAX_SEEDS = 1_000_000


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Cast:
    """Which identities a command shows, and how their generator is loaded."""

    seeds: Seeds = "0"
    truncation: Annotated[float, Parameter(help="0 gives the average identity, and 1 the full variety.")] = 0.7
    fixed_triplanes: Annotated[Flag, Parameter(help="The pickle comes from NVIDIA's fixed_triplanes branch.")] = False
    device: Device = None

    def load(self, generator: str) -> Any:
        plane_axes = ("xy", "yz", "zx") if self.fixed_triplanes else None
        return podia.load_generator(generator, device=self.device, plane_axes=plane_axes)  # type: ignore[arg-type]


@app.command(sort_key=10)
def render(
    generator: GeneratorName,
    /,
    *,
    out: OutFolder,
    cast: Cast = Cast(),
    yaw: float = 0.0,
    pitch: float = 0.0,
    camera: Path | None = None,
    condition: Path | None = None,
    json: Json = False,
) -> None:
    """Render identities as PNG files.

    Args:
        yaw: Degrees by which the camera moves toward +x.
        pitch: Degrees by which it moves up.
        camera: A JSON list of EG3D's 25 camera numbers, in place of yaw and pitch.
        condition: The same for the camera given to the mapping network. By default it is frontal.
    """
    chosen, network = parse_seeds(cast.seeds), cast.load(generator)
    paths = podia.render(
        network, chosen, out, yaw=yaw, pitch=pitch, camera=camera, condition=condition, truncation=cast.truncation
    )
    report(json, {"images": paths}, paths)


@app.command(sort_key=11)
def mesh(
    generator: GeneratorName,
    /,
    *,
    out: OutFolder,
    cast: Cast = Cast(),
    resolution: int | None = None,
    level: float = 10.0,
    format: str = "glb",
    texture: Flag = False,
    texture_size: int = 1024,
    faces: int | None = None,
    smoothing: int = 10,
    json: Json = False,
) -> None:
    """Extract coloured meshes.

    Args:
        resolution: Grid points along each side, up to 1024. By default 512 for the published models and 128 for mini.
        level: The raw density at the surface.
        format: glb, obj, ply or stl, or mrc for the density volume.
        texture: Bake a UV texture, in place of colours by vertex. For glb and obj.
        texture_size: Its side, in pixels.
        faces: The most faces. By default 200,000, or 30,000 with a texture.
        smoothing: Rounds of smoothing.
    """
    chosen, network = parse_seeds(cast.seeds), cast.load(generator)
    paths = podia.mesh(
        network,
        chosen,
        out,
        resolution=resolution,
        level=level,
        format=format,
        texture=texture,
        texture_size=texture_size,
        faces=faces,
        smoothing=smoothing,
        truncation=cast.truncation,
    )
    report(json, {"meshes": paths}, paths)


@app.command(sort_key=12)
def video(
    generator: GeneratorName,
    /,
    *,
    out: str,
    cast: Cast = Cast(),
    interpolate: Flag = False,
    beside: str | None = None,
    shape: Flag = False,
    yaw: float = 20.0,
    pitch: float = 12.0,
    frames: int = 120,
    fps: float = 25.0,
    format: str | None = None,
    json: Json = False,
) -> None:
    """Film a grid of identities as the camera sweeps round them.

    Args:
        out: A file that ends in .mp4 or .gif, or else a folder for video.mp4.
        interpolate: Show one identity that passes through the seeds, in place of a grid.
        beside: Another generator to show on the left, such as the source.
        shape: Also show the shaded geometry.
        yaw: Degrees to each side.
        pitch: Degrees from lowest to highest.
        frames: The length of the loop.
        fps: Frames a second.
        format: mp4 or gif, if out is a folder.
    """
    chosen, network = parse_seeds(cast.seeds), cast.load(generator)
    path = podia.video(
        network,
        chosen,
        out,
        interpolate=interpolate,
        beside=beside and cast.load(beside),
        shape=shape,
        yaw=yaw,
        pitch=pitch,
        frames=frames,
        fps=fps,
        format=format,
        truncation=cast.truncation,
    )
    report(json, {"video": path}, [path])


@app.command(sort_key=13)
def invert(
    photo: Path,
    /,
    *,
    generator: GeneratorName,
    out: OutFolder = "podia-out",
    source: str | None = None,
    camera: Path | None = None,
    overrides: Overrides = (),
    device: Device = None,
    json: Json = False,
) -> None:
    """Find a photo in the source generator, and render and mesh that identity in an adapted one.

    Args:
        photo: A face, cropped as the source generator's renders are.
        source: The generator that it was adapted from, if that is not a preset's.
        camera: A JSON list of the photo's 25 camera numbers. By default the pose is found too.
    """
    found = podia.invert(
        photo, generator, out, source=source, camera=camera, settings=settings_of(overrides), device=device
    )
    lines = [f"yaw {found.yaw}, pitch {found.pitch}, reconstructed to {found.psnr} dB", *found.files]
    report(json, found.model_dump(mode="json"), lines)


def parse_seeds(text: str) -> list[int]:
    """ "0-2,7" is 0, 1, 2 and 7."""
    seeds: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,10})\s*(?:-\s*([0-9]{1,10})\s*)?", item)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise InputError(f"Cannot read {item!r} in --seeds. Give numbers and rising ranges, such as 0-2,7.")
        if len(seeds) + len(span) > MAX_SEEDS:
            raise InputError(f"--seeds names more than {MAX_SEEDS:,} seeds, which is the limit.")
        seeds += span
    return seeds
