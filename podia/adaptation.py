"""`podia.adapt`, and what it returns."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from podia.errors import InputError, PodiaError
from podia.flows.adapt import adapt_planned
from podia.flows.diagram import stages
from podia.flows.plan import Plan
from podia.flows.planning import make_plan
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
    method: str | None = None
    run: str | None = None
    error: str | None = None  # only in a batch, where a failure raises nothing
    texts: list[str] = []
    stages: list[Stage] = []
    preview: str | None = None
    generator: str | None = None
    contact_sheet: str | None = None
    turntable: str | None = None
    meshes: list[str] = []
    report: str | None = None
    metrics: Figures = {}
    licences: list[str] = []


def adapt(
    prompt: str,
    *,
    subclasses: Sequence[str] = (),
    debias: bool = False,
    method: str | None = None,
    instance: int | None = None,
    dataset: Place | None = None,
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
    `instance` picks the look of one target in the preview, and `dataset` takes the place of the targets.
    """
    if isinstance(subclasses, str):
        raise InputError(f"subclasses must be a list of texts, such as [{subclasses!r}].")
    chosen = {"instance.pick": instance, "dataset": dataset and str(dataset)}
    changes = changes_of(config, {**(settings or {}), **{key: x for key, x in chosen.items() if x is not None}}, method)
    request = Request(
        prompt=prompt, subclasses=tuple(subclasses), debias=debias, preview=preview, preset=preset, settings=changes
    )
    return fulfil(request, store, device, force, dry_run, out)


def changes_of(config: Place | None, settings: Mapping[str, Any] | None, method: str | None) -> dict[str, Any]:
    """The default method is left out, so that naming it asks for the same run."""
    changes = read_changes(
        Path(config) if config else None, {**(settings or {}), **({"method": method.lower()} if method else {})}
    )
    return {key: value for key, value in changes.items() if (key, value) != ("method", "podia")}


def message_of(error: Exception) -> str:
    """Logs a failure that is not to stop the runs after it."""
    message = str(error) if isinstance(error, PodiaError) else f"{type(error).__name__}: {error}"
    log.error("Failed: %s", message, exc_info=not isinstance(error, PodiaError))
    return message


def outputs_of(plan: Plan) -> list[Output]:
    for text in plan.texts:
        log.info("Text: %s", text)
    return stages(plan) if plan.run.dry_run else run_flow(adapt_planned, plan)


def fulfil(
    request: Request, store: Place | None, device: str | None, force: Sequence[str], dry_run: bool, out: Place | None
) -> Adaptation:
    plan = make_plan(request, str(store or ""), device, force, dry_run)
    folder = local_folder(out) if out and not dry_run else None
    return describe(plan, outputs_of(plan), folder)


def describe(plan: Plan, outputs: Sequence[Output], out: Path | None) -> Adaptation:
    finished = {output.name: output for output in outputs if output.status != "pending"}
    adapted = next((output for output in finished.values() if "generator.json" in output.files), None)
    files: dict[str, File] = {}
    if targets := finished.get("synthesize"):
        files[PREVIEW] = targets.pictures[PREVIEW]
    files |= {f"generator/{name}": file for name, file in (adapted.files if adapted else {}).items()}
    files |= {
        name: file for key in ("export", "report") if key in finished for name, file in finished[key].files.items()
    }
    places = deliver(files, Store(plan.run.store), out)
    return Adaptation(
        prompt=plan.request.prompt,
        method=plan.recipe.method,
        run=plan.request.id,
        texts=plan.texts,
        stages=[Stage.model_validate(output, from_attributes=True) for output in outputs],
        preview=places.get(PREVIEW),
        generator=places["generator/generator.json"].removesuffix("generator.json")[:-1] if adapted else None,
        contact_sheet=places.get("contact-sheet.png"),
        turntable=places.get("turntable.gif"),
        meshes=[place for name, place in places.items() if name.endswith(".glb")],
        report=places.get("report.html"),
        metrics=finished["evaluate"].figures if "evaluate" in finished else {},
        licences=list((adapted or outputs[-1]).licences),
    )


def deliver(files: Mapping[str, File], store: Store, out: Path | None) -> dict[str, str]:
    """Copies files to `out`, if there is one, and says where each is."""
    if out:
        store.download(files, out)
    return {name: str(out / name) if out else store.uri(file.path) for name, file in files.items()}
