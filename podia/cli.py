"""The command line. Results go to stdout and progress to stderr."""

import ctypes
import json as jsonlib
import logging
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

import podia
from podia.errors import InputError, PodiaError

MAX_SEEDS = 1_000_000

app = App(name="podia", help=podia.__doc__, default_parameter=Parameter(negative=()), result_action="return_value")

Json = Annotated[bool, Parameter(help="Print one JSON document.")]
Device = Annotated[str | None, Parameter(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")]
GeneratorName = Annotated[str, Parameter(help="A folder that podia saved, an EG3D pickle, or a preset's name.")]
Seeds = Annotated[str, Parameter(help="Identities, such as 0-2,7.")]
Truncation = Annotated[float, Parameter(help="0 gives the average identity, and 1 the full variety.")]
OutFolder = Annotated[str, Parameter(help="The folder to write to.")]
Planes = Annotated[bool, Parameter(help="The pickle was trained on NVIDIA's fixed_triplanes branch.")]


@app.command(sort_key=0)
def adapt(
    prompt: str,
    /,
    *,
    subclass: tuple[str, ...] = (),
    debias: bool = False,
    template: str | None = None,
    preview: bool = False,
    preset: str = "full",
    config: Path | None = None,
    overrides: Annotated[tuple[str, ...], Parameter(name="--set")] = (),
    store: str | None = None,
    device: Device = None,
    force: tuple[str, ...] = (),
    dry_run: bool = False,
    out: str | None = None,
    json: Json = False,
) -> None:
    """Adapt a 3D generator to a prompt. Run it again to resume.

    Args:
        prompt: A subject, such as "a horse".
        subclass: A kind of the subject; repeat it. Each gets an equal share of the targets.
        debias: Use the paper's subclasses (bear, dog, zootopia, 3D animation characters, human face).
        template: The text around the subject, with {} in its place.
        preview: Stop after a few source and target pairs.
        preset: full (the published models; needs a GPU) or mini (ships with podia).
        config: A TOML file of settings, laid over the preset.
        overrides: One setting, such as finetune.kimg=20; repeat it.
        store: A folder or fsspec URL. By default PODIA_STORE, or else ~/.podia/store.
        force: A stage to run again although it is cached; repeat it.
        dry_run: List what is cached and what would run.
        out: A folder to copy the results to.
    """
    from podia.presets import parse_override

    settings = dict(map(parse_override, overrides)) | ({} if template is None else {"prompts.template": template})
    result = podia.adapt(
        prompt,
        subclasses=subclass,
        debias=debias,
        preview=preview,
        preset=preset,
        config=config,
        settings=settings,
        store=store,
        device=device,
        force=force,
        dry_run=dry_run,
        out=out,
    )
    places = {
        "preview": result.preview,
        "generator": result.generator,
        "sheet": result.contact_sheet,
        "turntable": result.turntable,
    }
    rows = [
        *((stage.name, stage.status) for stage in result.stages),
        *((name, place) for name, place in places.items() if place),
        *(("mesh", place) for place in result.meshes),
        *(("licence", licence) for licence in result.licences),
    ]
    _report(json, result.model_dump(mode="json"), [f"{name:<12}{value}" for name, value in rows])


@app.command(sort_key=1)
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
    _report(json, {"images": paths}, paths)


@app.command(sort_key=2)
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
    _report(json, {"meshes": paths}, paths)


@app.command(sort_key=3)
def bench(*rows: str, preset: str = "full", no_peers: bool = False, device: Device = None, json: Json = False) -> None:
    """Time the stages on this machine. It needs no network.

    Args:
        rows: finetune, translate, ppd, render, mesh or prompt. By default all.
        preset: full (the published sizes, with random weights; needs a GPU) or mini.
        no_peers: Leave out stock and compiled diffusers, which take most of the time.
    """
    results = podia.benchmark(rows, preset=preset, peers=not no_peers, device=device)
    _report(json, results, [f"{name:<44}{value}" for name, value in results.items() if value is not None])


@app.command(sort_key=4)
def rebuild_mini(
    *,
    out: OutFolder,
    part: tuple[str, ...] = (),
    seed: int = 0,
    effort: float = 1.0,
    scratch: Path = Path("podia-rebuild"),
    json: Json = False,
) -> None:
    """Train the mini preset's models from scratch. Run it again to resume.

    Args:
        part: Build only this part and what it needs; repeat it.
        seed: Decides the pictures and the initial weights.
        effort: A factor on the numbers of pictures and steps.
        scratch: Where pictures and checkpoints are kept meanwhile.
    """
    from podia.tasks.rebuild import rebuild

    rebuild(Path(out), scratch, part, seed, effort)
    _report(json, {"models": out}, [out])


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


def _report(json: bool, document: object, lines: Sequence[object]) -> None:
    print(jsonlib.dumps(document, indent=1, default=str) if json else "\n".join(map(str, lines)))


class StderrHandler(logging.Handler):
    """Looks stderr up for each line, because a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, and a CPU spends a third of a render getting them again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(mmap_threshold, 2**28)
        mallopt(trim_threshold, 2**30)


def main(arguments: Sequence[str] | None = None) -> int:
    _keep_freed_memory()
    handler = StderrHandler()
    handler.addFilter(logging.Filter("podia"))  # Prefect's own log goes to its UI
    logging.basicConfig(format="%(message)s", handlers=[handler])
    try:
        app(arguments, print_error=False, exit_on_error=False)
    except (PodiaError, CycloptsError) as error:
        print(f"podia: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, PodiaError) else InputError.exit_code
    return 0
