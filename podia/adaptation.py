"""`podia.adapt`, and what it returns."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from podia.errors import InputError
from podia.flows.adapt import adapt_planned, stages
from podia.flows.plan import make_plan
from podia.flows.request import Request
from podia.flows.runtime import run_flow
from podia.places import Place, local_folder
from podia.presets import read_changes
from podia.storage.manifest import Figures, File
from podia.storage.store import Store
from podia.tasks.progress import log
from podia.tasks.references import PREVIEW, Output


class Stage(BaseModel):
    name: str
    status: Literal["ran", "cached", "pending"]
    uri: str | None
    seconds: float | None  # of a pending stage, an estimate if the store holds one like it
    figures: Figures


class Adaptation(BaseModel):
    """Where the results are: in `out` if it was given, and otherwise in the store."""

    prompt: str
    run: str | None = None
    error: str | None = None  # only in a batch, where a failure raises nothing
    texts: list[str] = []
    stages: list[Stage] = []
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
    if isinstance(subclasses, str):
        raise InputError(f"subclasses must be a list of texts, such as [{subclasses!r}].")
    changes = read_changes(Path(config) if config else None, settings)
    request = Request(
        prompt=prompt, subclasses=tuple(subclasses), debias=debias, preview=preview, preset=preset, settings=changes
    )
    return fulfil(request, store, device, force, dry_run, out)


def fulfil(
    request: Request, store: Place | None, device: str | None, force: Sequence[str], dry_run: bool, out: Place | None
) -> Adaptation:
    plan = make_plan(request, str(store or ""), device, force, dry_run)
    folder = local_folder(out) if out and not dry_run else None
    for text in plan.texts:
        log.info("Text: %s", text)
    outputs = stages(plan) if dry_run else run_flow(adapt_planned, plan)
    return Adaptation(
        prompt=request.prompt,
        run=request.id,
        texts=plan.texts,
        stages=[Stage.model_validate(output, from_attributes=True) for output in outputs],
        licences=list(outputs[-1].licences),
        **_deliver({output.name: output for output in outputs if output.pictures}, Store(plan.run.store), folder),
    )


def _deliver(finished: Mapping[str, Output], store: Store, out: Path | None) -> dict[str, Any]:
    """Copies the results to `out`, if there is one, and says where each is."""
    files: dict[str, File] = {}
    if targets := finished.get("synthesize"):
        files[PREVIEW] = targets.pictures[PREVIEW]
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
