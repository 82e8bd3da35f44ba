"""Using a generator: loading, rendering, meshing and filming. None of it imports Prefect or diffusers."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import torch
from PIL.Image import Image
from torch import Tensor

from podia import presets
from podia.errors import InputError
from podia.models.cameras import parse_camera
from podia.models.cgnerf.generator import CgNerf
from podia.models.devices import choose_device
from podia.models.eg3d.decode import PlaneAxes
from podia.models.files import Snapshot
from podia.models.images import to_pictures
from podia.models.radiance import Generator3D
from podia.models.views import TRUNCATION, Subject, render_seeds
from podia.models.volume import SURFACE_DENSITY
from podia.places import Place, local_folder
from podia.storage.background import Background
from podia.storage.sources import fetch
from podia.storage.tables import read_file
from podia.storage.whole import written_whole
from podia.tasks.progress import progress

PNG_WRITERS = 8
MAX_CAMERA_BYTES = 2**20
MAX_GRID_SEEDS, MAX_MORPHED_SEEDS = 64, 1000


def load_generator(location: Place, *, device: str | None = None, plane_axes: PlaneAxes | None = None) -> Generator3D:
    """A generator from a folder that podia saved, an EG3D pickle (either may be a URL), or a preset's name."""
    chosen = choose_device(device)
    if location in presets.NAMES:
        location = presets.read_settings(str(location))["models"]["source"]
    snapshot = Snapshot(fetch(str(location)))
    return (
        snapshot.cgnerf(chosen) if (snapshot.path / "cgnerf.json").is_file() else snapshot.generator(chosen, plane_axes)
    )


def render(
    generator: Generator3D | Place,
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
    view = require_in_view(network, read_camera(camera)) if camera else network.config.rig.cameras(yaw, pitch)
    if condition and isinstance(network, CgNerf):
        raise InputError("A CG-NeRF's mapping networks take no camera. Its condition comes from `podia cgnerf sample`.")
    conditioning = read_camera(condition) if condition else None
    paths = _seed_paths(seeds, out, "png")
    with progress("render", len(paths)) as report, Background(PNG_WRITERS) as writer:
        for done, (seed, path) in enumerate(paths.items()):
            report(done)
            # One at a time, so that a seed's picture does not depend on its neighbours even in the last bit.
            (picture,) = to_pictures(render_seeds(network, [seed], view, truncation, conditioning))
            writer.start(_save_picture, picture, path)
    return list(paths.values())


def mesh(
    generator: Generator3D | Place,
    seeds: Sequence[int],
    out: Place,
    *,
    resolution: int | None = None,
    level: float = SURFACE_DENSITY,
    format: str = "glb",
    texture: bool = False,
    texture_size: int = 1024,
    faces: int | None = None,
    smoothing: int = 10,
    truncation: float = TRUNCATION,
) -> list[Path]:
    """Writes seed0000.glb and so on: the surface at raw density `level`, coloured by vertex or by a texture."""
    from podia.models import mesh_files  # slow imports that render can skip
    from podia.models.mesh import MeshConfig, density_volume
    from podia.models.paint import finished_mesh

    format = _one_of(format, get_args(mesh_files.MeshFormat), "mesh")
    if texture and format not in mesh_files.TEXTURED_FORMATS:
        raise InputError(f"A texture needs the format {' or '.join(mesh_files.TEXTURED_FORMATS)}, not {format}.")
    surface = {"resolution": resolution, "level": level, "faces": faces, "smoothing": smoothing}
    config = presets.validate(MeshConfig, surface | {"texture": texture, "texture_size": texture_size})
    network = _ready(generator, seeds, truncation)
    paths = _seed_paths(seeds, out, format)
    with progress("mesh", len(paths)) as report:
        for done, (seed, path) in enumerate(paths.items()):
            report(done)
            subject = Subject.of_seed(network, seed, truncation)
            with written_whole(path.parent) as partial:
                if format == "mrc":
                    mesh_files.save_volume(*density_volume(subject, config), partial / path.name)
                else:
                    mesh_files.save_mesh(finished_mesh(subject, config), partial / path.name, network.config.rig)
    return list(paths.values())


def video(
    generator: Generator3D | Place,
    seeds: Sequence[int],
    out: Place,
    *,
    interpolate: bool = False,
    beside: Generator3D | Place | None = None,
    shape: bool = False,
    yaw: float = 20.0,
    pitch: float = 12.0,
    frames: int = 120,
    fps: float = 25.0,
    format: str | None = None,
    truncation: float = TRUNCATION,
) -> Path:
    """Films the seeds in a grid, or one after another, over one loop of the camera. `out` is a file or a folder."""
    from podia.models.video import VideoConfig, film, write_video

    suffix = Path(out).suffix[1:] if not Path(out).expanduser().is_dir() else ""
    ending = _one_of(format or suffix or "mp4", ("mp4", "gif"), "video")
    if suffix and suffix.lower() != ending:
        raise InputError(f"{out} does not end in .{ending}. Rename it, or leave out the format.")
    if not 0 < len(seeds) <= (limit := MAX_MORPHED_SEEDS if interpolate else MAX_GRID_SEEDS):
        raise InputError(f"This video takes from 1 to {limit} seeds, not {len(seeds)}.")
    look = {"poses": {"yaw": yaw, "pitch": pitch}, "interpolate": interpolate, "shape": shape}
    config = presets.validate(VideoConfig, look | {"frames": frames, "fps": fps})
    networks = [_ready(each, seeds, truncation) for each in (beside, generator) if each is not None]
    place = local_folder(out, make=not suffix)
    path = local_folder(place.parent) / place.name if suffix else place / f"video.{ending}"
    with progress("video", frames) as report, written_whole(path.parent) as partial:
        write_video(film(networks, seeds, truncation, config, report), partial / path.name, fps)
    return path


def _save_picture(picture: Image, path: Path) -> None:
    with written_whole(path.parent) as partial:
        picture.save(partial / path.name)


def _one_of(format: str, known: Sequence[str], kind: str) -> str:
    if format.lower() not in known:
        raise InputError(f"There is no {kind} format {format!r}. Choose from: {', '.join(known)}.")
    return format.lower()


def require_seeds(seeds: Sequence[int]) -> None:
    if wrong := [seed for seed in seeds if not 0 <= seed < 2**32]:
        raise InputError(f"A seed must be from 0 to {2**32 - 1}, not {wrong[0]}.")


def _ready(generator: Generator3D | Place, seeds: Sequence[int], truncation: float) -> Generator3D:
    require_seeds(seeds)
    if not math.isfinite(truncation):
        raise InputError(f"The truncation must be a number, usually from 0 to 1, not {truncation}.")
    return generator if isinstance(generator, Generator3D) else load_generator(generator)


def read_camera(file: Place) -> Tensor:
    return parse_camera(read_file(Path(file), MAX_CAMERA_BYTES), file)


def require_in_view(generator: Generator3D, camera: Tensor) -> Tensor:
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
