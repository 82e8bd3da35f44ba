"""The Python interface. The command line is a thin layer over it."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from pydantic import BaseModel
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
from podia.storage.background import Background
from podia.storage.manifest import Figures, File
from podia.storage.sources import fetch
from podia.storage.store import Store
from podia.tasks.progress import log, progress
from podia.tasks.references import PREVIEW, Output

Place = str | Path
PNG_WRITERS = 8


class Stage(BaseModel):
    name: str
    status: Literal["ran", "cached", "pending"]
    uri: str | None
    seconds: float
    figures: Figures


class Adaptation(BaseModel):
    """Where the results are: in `out` if it was given, and otherwise in the store."""

    prompt: str
    texts: list[str]
    stages: list[Stage]
    preview: str | None = None
    generator: str | None = None
    contact_sheet: str | None = None
    turntable: str | None = None
    meshes: list[str] = []
    licences: list[str] = []


def adapt(
    prompt: str,
    *,
    subclasses: Sequence[str] = (),
    debias: bool = False,
    preview: bool = False,
    preset: str = "full",
    config: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    store: Place | None = None,
    device: str | None = None,
    force: Sequence[str] = (),
    dry_run: bool = False,
    out: Place | None = None,
) -> Adaptation:
    """Adapts the source generator to a prompt, reusing whatever the store already holds.

    `settings` has dotted keys, such as `{"finetune.kimg": 20}`, and overrides the TOML file `config`.
    """
    # Here, so that rendering and meshing never import Prefect or diffusers.
    from podia.flows.adapt import adapt_planned, stages
    from podia.flows.plan import make_plan
    from podia.flows.recipe import Recipe
    from podia.flows.runtime import run_flow

    if isinstance(subclasses, str):
        raise InputError(f"subclasses must be a list of texts, such as [{subclasses!r}].")
    recipe = presets.validate(Recipe, presets.read_settings(preset, Path(config) if config else None, settings))
    plan = make_plan(recipe, prompt, subclasses, debias, preview, str(store or ""), device, force, dry_run)
    folder = _folder(out) if out and not dry_run else None
    for text in plan.texts:
        log.info("Text: %s", text)
    outputs = stages(plan) if dry_run else run_flow(adapt_planned, plan)
    return Adaptation(
        prompt=prompt,
        texts=plan.texts,
        stages=[Stage.model_validate(output, from_attributes=True) for output in outputs],
        licences=list(outputs[-1].licences),
        **_deliver({output.name: output for output in outputs if output.preview}, Store(plan.run.store), folder),
    )


def _deliver(finished: Mapping[str, Output], store: Store, out: Path | None) -> dict[str, Any]:
    """Copies the results to `out`, if there is one, and says where each is."""
    files: dict[str, File] = {}
    if (targets := finished.get("synthesize")) and targets.preview:
        files[PREVIEW] = targets.preview
    if adapted := finished.get("finetune"):
        files |= {f"generator/{name}": file for name, file in adapted.files.items()}
    if results := finished.get("export"):
        files |= results.files
    if out:
        store.download(files, out)
    places = {name: str(out / name) if out else store.uri(file.path) for name, file in files.items()}
    return {
        "preview": places.get(PREVIEW),
        "generator": places["generator/generator.json"].removesuffix("generator.json")[:-1] if adapted else None,
        "contact_sheet": places.get("contact-sheet.png"),
        "turntable": places.get("turntable.gif"),
        "meshes": [place for name, place in places.items() if name.endswith(".glb")],
    }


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


def benchmark(
    rows: Sequence[str] = (), *, preset: str = "full", peers: bool = True, device: str | None = None
) -> dict[str, Any]:
    """Times these rows of `podia bench`, or all of them."""
    from podia.bench.rows import measure

    return measure(rows, preset, device, peers)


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
    folder = _folder(out)
    return {seed: folder / f"seed{seed:04d}.{suffix}" for seed in seeds}


def _folder(path: Place) -> Path:
    if "://" in str(path):
        raise InputError(f"{path} is a URL, but results are copied only to a local folder.")
    folder = Path(path).expanduser().resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}.") from error
    return folder
