"""Commands that use a generator."""

import re
from pathlib import Path
from typing import Any

import podia
from podia.cli.options import (
    Device,
    GeneratorName,
    Json,
    OutFolder,
    Planes,
    Seeds,
    Truncation,
    app,
    report,
)
from podia.errors import InputError

MAX_SEEDS = 1_000_000


@app.command(sort_key=10)
def render(
    generator: GeneratorName,
    /,
    *,
    out: OutFolder,
    seeds: Seeds = "0",
    yaw: float = 0.0,
    pitch: float = 0.0,
    camera: Path | None = None,
    condition: Path | None = None,
    truncation: Truncation = 0.7,
    fixed_triplanes: Planes = False,
    device: Device = None,
    json: Json = False,
) -> None:
    """Render identities as PNG files.

    Args:
        yaw: Degrees by which the camera moves toward +x.
        pitch: Degrees by which it moves up.
        camera: A JSON list of EG3D's 25 camera numbers, in place of yaw and pitch.
        condition: The same for the camera given to the mapping network. By default it is frontal.
    """
    chosen, network = parse_seeds(seeds), _load(generator, device, fixed_triplanes)
    paths = podia.render(
        network, chosen, out, yaw=yaw, pitch=pitch, camera=camera, condition=condition, truncation=truncation
    )
    report(json, {"images": paths}, paths)


@app.command(sort_key=11)
def mesh(
    generator: GeneratorName,
    /,
    *,
    out: OutFolder,
    seeds: Seeds = "0",
    resolution: int | None = None,
    level: float = 10.0,
    format: str = "glb",
    truncation: Truncation = 0.7,
    fixed_triplanes: Planes = False,
    device: Device = None,
    json: Json = False,
) -> None:
    """Extract coloured meshes.

    Args:
        resolution: Grid points along each side, up to 1024. By default 512 for the published models and 128 for mini.
        level: The raw density at the surface.
        format: glb, ply, obj or stl.
    """
    chosen, network = parse_seeds(seeds), _load(generator, device, fixed_triplanes)
    paths = podia.mesh(network, chosen, out, resolution=resolution, level=level, format=format, truncation=truncation)
    report(json, {"meshes": paths}, paths)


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


def _load(generator: str, device: str | None, fixed_triplanes: bool) -> Any:
    return podia.load_generator(generator, device=device, plane_axes=("xy", "yz", "zx") if fixed_triplanes else None)
