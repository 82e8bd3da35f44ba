"""`podia.train_cgnerf`."""

from collections.abc import Mapping, Sequence
from typing import Any

from podia.flows import cgnerf
from podia.flows.runtime import run_flow
from podia.places import Place
from podia.presets import read_changes
from podia.results import Outcome, deliver, destination, stages_of
from podia.storage.destination import Destination
from podia.storage.manifest import Figures
from podia.storage.sources import from_anywhere
from podia.storage.store import Store
from podia.tasks.references import PREVIEW, Output


class CgNerfTraining(Outcome):
    model: str | None = None
    metrics: list[Figures] = []  # on the test set, for each kind of condition


def train_cgnerf(
    data: Place,
    *,
    conditions: Sequence[str] = (),
    group: str | None = None,
    preset: str = "celeba-hq",
    config: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    store: Place | None = None,
    device: str | None = None,
    force: Sequence[str] = (),
    dry_run: bool = False,
    out: Place | None = None,
    overwrite: bool = False,
) -> CgNerfTraining:
    """Trains on a folder or zip of pictures, a dataset or a run's targets in the store, or "mini", the world."""
    chosen = {"conditions.kinds": list(dict.fromkeys(map(str.lower, conditions))), "dataset.group": group}
    changes = read_changes(config, {**(settings or {}), **{key: value for key, value in chosen.items() if value}})
    request = cgnerf.CgNerfRequest(prompt=from_anywhere(str(data)), preset=preset, settings=changes)
    return fulfil(request, store, device, force, dry_run, out, overwrite)


def fulfil(
    request: cgnerf.CgNerfRequest,
    store: Place | None,
    device: str | None,
    force: Sequence[str],
    dry_run: bool,
    out: Place | None,
    overwrite: bool,
) -> CgNerfTraining:
    plan = cgnerf.make_plan(request, str(store or ""), device, force, dry_run)
    inputs = dict(plan).values()
    folder = destination(out, request.id, overwrite, plan.run.store, inputs) if out and not dry_run else None
    outputs = cgnerf.stages(plan) if dry_run else run_flow(cgnerf.train_cgnerf, plan)
    return describe(request, Store(plan.run.store), outputs, folder)


def describe(
    request: cgnerf.CgNerfRequest, store: Store, outputs: Sequence[Output], out: Destination | None
) -> CgNerfTraining:
    result = CgNerfTraining(prompt=request.prompt, run=request.id, stages=stages_of(outputs))
    trained, measured = outputs[-2:]
    if measured.status != "pending":
        files = {f"model/{name}": file for name, file in trained.files.items() if name.startswith("cgnerf.")}
        places = deliver(files | {PREVIEW: measured.pictures[PREVIEW]}, store, out)
        result.model, result.preview = places["model"], places[PREVIEW]
        result.metrics, result.licences = measured.figures["table"], list(trained.licences)
    return result
