"""Using a generator: loading, rendering and meshing. None of it imports Prefect or diffusers."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor

from podia import presets
from podia.errors import InputError
from podia.models.cameras import read_camera
from podia.models.devices import choose_device
from podia.models.eg3d.decode import PlaneAxes
from podia.models.eg3d.files import Snapshot
from podia.models.eg3d.generator import Generator
from podia.models.eg3d.views import TRUNCATION, Subject, render_seeds
from podia.models.images import to_pictures
from podia.models.volume import SURFACE_DENSITY
from podia.places import Place, local_folder
from podia.storage.background import Background
from podia.storage.sources import fetch
from podia.tasks.progress import progress

PNG_WRITERS = 8


def load_generator(location: Place, *, device: str | None = None, plane_axes: PlaneAxes | None = None) -> Generator:
    """A generator from a folder that podia saved, an EG3D pickle (either may be a URL), or a preset's name."""
    chosen = choose_device(device)
    if location in presets.NAMES:
        location = presets.read_settings(str(location))["models"]["source"]
    return Snapshot(fetch(str(location))).generator(chosen, plane_axes)


def render(
    generator: Generator | Place,
    seeds: Sequence[int],
    out: Place,
    *,
    yaw: float = 0.0,
    pitch: float = 0.0,
    camera: Place | None = None,
    condition: Place | None = None,
    truncation: float = TRUNCATION,
) -> list[Path]:
    """Writes seed0000.png and so on. `camera` and `condition` are JSON files of 25 numbers."""
    if camera and (yaw or pitch):
        raise InputError("Give either a camera file or a yaw and pitch, not both.")
    if not (math.isfinite(yaw) and abs(pitch) < 90):
        raise InputError(f"The yaw must be finite and the pitch between -90 and 90 degrees, not {yaw} and {pitch}.")
    network = _ready(generator, seeds, truncation)
    view = _visible(network, read_camera(Path(camera))) if camera else network.config.rig.cameras(yaw, pitch)
    conditioning = read_camera(Path(condition)) if condition else None
    paths = _seed_paths(seeds, out, "png")
    with progress("render", len(paths)) as report, Background(PNG_WRITERS) as writer:
        for done, (seed, path) in enumerate(paths.items()):
            report(done)
            # One at a time, so that a seed's picture does not depend on its neighbours even in the last bit.
            (picture,) = to_pictures(render_seeds(network, [seed], view, truncation, conditioning))
            writer.start(picture.save, path)
    return list(paths.values())


def mesh(
    generator: Generator | Place,
    seeds: Sequence[int],
    out: Place,
    *,
    resolution: int | None = None,
    level: float = SURFACE_DENSITY,
    format: str = "glb",
    truncation: float = TRUNCATION,
) -> list[Path]:
    """Writes seed0000.glb and so on: the surface at raw density `level`, coloured by vertex."""
    from podia.models.mesh import MeshConfig, MeshFormat, generator_mesh, save_mesh  # slow imports that render can skip

    if format.lower() not in get_args(MeshFormat):
        raise InputError(f"There is no mesh format {format!r}. Choose from: {', '.join(get_args(MeshFormat))}.")
    config = presets.validate(MeshConfig, {"resolution": resolution, "level": level})
    network = _ready(generator, seeds, truncation)
    paths = _seed_paths(seeds, out, format.lower())
    with progress("mesh", len(paths)) as report:
        for done, (seed, path) in enumerate(paths.items()):
            report(done)
            save_mesh(generator_mesh(Subject(network, seed, truncation).field, config), path)
    return list(paths.values())


def _ready(generator: Generator | Place, seeds: Sequence[int], truncation: float) -> Generator:
    if wrong := [seed for seed in seeds if not 0 <= seed < 2**32]:
        raise InputError(f"A seed must be from 0 to {2**32 - 1}, not {wrong[0]}.")
    if not math.isfinite(truncation):
        raise InputError(f"The truncation must be a number, usually from 0 to 1, not {truncation}.")
    return generator if isinstance(generator, Generator) else load_generator(generator)


def _visible(generator: Generator, camera: Tensor) -> Tensor:
    """Rays have fixed ends, so from too near or too far the picture would be blank."""
    distance, limits = float(torch.linalg.norm(camera[0, 3:12:4])), generator.config.volume.limits
    if limits and not limits[0] < distance < limits[1]:
        raise InputError(
            f"The camera is {distance:.3g} from the origin, but rays run only from {limits[0]} to {limits[1]}."
        )
    return camera


def _seed_paths(seeds: Sequence[int], out: Place, suffix: str) -> dict[int, Path]:
    folder = local_folder(out)
    return {seed: folder / f"seed{seed:04d}.{suffix}" for seed in seeds}
