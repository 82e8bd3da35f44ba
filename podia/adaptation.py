"""`podia.adapt`, and what it returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from podia.errors import InputError
from podia.flows.adapt import adapt_planned
from podia.flows.diagram import stages
from podia.flows.plan import Plan
from podia.flows.planning import make_plan
from podia.flows.request import Request
from podia.flows.runtime import run_flow
from podia.places import Place
from podia.presets import read_changes
from podia.results import Outcome, deliver, destination, stages_of
from podia.storage.destination import Destination
from podia.storage.manifest import Figures, File
from podia.storage.store import Store
from podia.tasks.progress import log
from podia.tasks.references import PREVIEW, Output


class Adaptation(Outcome):
    method: str | None = None
    texts: list[str] = []
    generator: str | None = None
    contact_sheet: str | None = None
    turntable: str | None = None
    meshes: list[str] = []
    report: str | None = None
    metrics: Figures = {}


def adapt(
    prompt: str,
    *,
    subclasses: Sequence[str] = (),
    debias: bool = False,
    method: str | None = None,
    fast: bool = False,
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
    overwrite: bool = False,
) -> Adaptation:
    """Adapts the source generator to a prompt, reusing whatever the store already holds.

    `settings` has dotted keys, such as `{"finetune.kimg": 20}`, and overrides the TOML file `config`.
    `instance` picks the look of one target in the preview, and `dataset` takes the place of the targets.
    `fast` fine-tunes by podia's own short recipe, and not the paper's.
    `overwrite` lets the results replace another run's in `out`.
    """
    if isinstance(subclasses, str):
        raise InputError(f"subclasses must be a list of texts, such as [{subclasses!r}].")
    chosen = {"instance.pick": instance, "dataset": dataset and str(dataset)}
    chosen = {key: value for key, value in chosen.items() if value is not None}
    changes = changes_of(config, {**(settings or {}), **chosen}, method, fast)
    request = Request(
        prompt=prompt, subclasses=tuple(subclasses), debias=debias, preview=preview, preset=preset, settings=changes
    )
    return fulfil(request, store, device, force, dry_run, out, overwrite)


def changes_of(
    config: Place | None, settings: Mapping[str, Any] | None, method: str | None, fast: bool
) -> dict[str, Any]:
    """The default method is left out, so that naming it asks for the same run."""
    chosen = ({"method": method.lower()} if method else {}) | ({"fast": True} if fast else {})
    changes = read_changes(config, {**(settings or {}), **chosen})
    return {key: value for key, value in changes.items() if (key, value) != ("method", "podia")}


def outputs_of(plan: Plan) -> list[Output]:
    for text in plan.texts:
        log.info("Text: %s", text)
    return stages(plan) if plan.run.dry_run else run_flow(adapt_planned, plan)


def fulfil(
    request: Request,
    store: Place | None,
    device: str | None,
    force: Sequence[str],
    dry_run: bool,
    out: Place | None,
    overwrite: bool,
) -> Adaptation:
    plan = make_plan(request, str(store or ""), device, force, dry_run)
    folder = destination(out, request.result, overwrite, plan.run.store, plan.inputs) if out and not dry_run else None
    return describe(request, Store(plan.run.store), outputs_of(plan), folder)


def describe(request: Request, store: Store, outputs: Sequence[Output], out: Destination | None) -> Adaptation:
    finished = {output.name: output for output in outputs if output.status != "pending"}
    adapted = next((output for output in finished.values() if "generator.json" in output.files), None)
    files: dict[str, File] = {}
    if targets := finished.get("synthesize"):
        files[PREVIEW] = targets.pictures[PREVIEW]
    files |= {f"generator/{name}": file for name, file in (adapted.files if adapted else {}).items()}
    files |= {
        name: file for key in ("export", "report") if key in finished for name, file in finished[key].files.items()
    }
    places = deliver(files, store, out)
    return Adaptation(
        prompt=request.prompt,
        method=request.recipe().method,
        run=request.id,
        texts=request.texts(),
        stages=stages_of(outputs),
        preview=places.get(PREVIEW),
        generator=places.get("generator"),
        contact_sheet=places.get("contact-sheet.png"),
        turntable=places.get("turntable.gif"),
        meshes=[place for name, place in places.items() if name.endswith(".glb")],
        report=places.get("report.html"),
        metrics=finished["evaluate"].figures if "evaluate" in finished else {},
        licences=list((adapted or outputs[-1]).licences),
    )
