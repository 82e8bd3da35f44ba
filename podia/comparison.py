"""`podia.compare`: methods by prompts."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from pydantic import BaseModel

from podia.adaptation import Adaptation, changes_of, describe, outputs_of
from podia.errors import InputError
from podia.flows.compare import compare_evaluations
from podia.flows.diagram import outline
from podia.flows.methods import METHODS
from podia.flows.planning import make_plan
from podia.flows.request import SHARED_STAGES, Request
from podia.flows.runtime import run_flow
from podia.flows.server import prefect_server
from podia.places import Place
from podia.results import deliver, destination, message_of
from podia.storage.keys import key_of
from podia.storage.store import Store
from podia.tasks.progress import log

COLUMNS = (
    *("text_match", "diversity", "kernel_distance", "yaw_error_deg", "estimated_yaw_error_deg", "view_error"),
    *("flatness", "right_species", "shape_error", "shape_missed", "targets_right_species", "targets_yaw_error_deg"),
    *("detail", "relative_diversity", "look_carried", "holes", "floaters"),
)


class Comparison(BaseModel):
    rows: list[dict[str, Any]]
    runs: list[Adaptation]
    table: str | None = None
    figures: list[str] = []
    study: list[str] = []  # the sheets and the blank votes, to hand out
    study_key: str | None = None


def compare(
    prompts: Sequence[str],
    *,
    methods: Sequence[str] = (),
    subclasses: Sequence[str] = (),
    debias: bool = False,
    fast: bool = False,
    preset: str = "full",
    config: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    store: Place | None = None,
    device: str | None = None,
    dry_run: bool = False,
    out: Place | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Adapts to each prompt by each method (by default all), beside the source. A run that fails has an `error`."""
    if not prompts or any(isinstance(texts, str) for texts in (prompts, methods, subclasses)):
        raise InputError('Give at least one prompt. In Python, prompts and methods are lists, such as ["a horse"].')
    if subclasses and len(prompts) > 1:
        raise InputError("Subclasses belong to one prompt, so give only one.")
    shared = {"subclasses": tuple(subclasses), "debias": debias, "preset": preset}
    settings = {"deliver": False, **(settings or {})}
    requests = [
        Request(prompt=prompt, settings=changes_of(config, settings, method, fast), **shared)
        for prompt in dict.fromkeys(prompts)
        for method in dict.fromkeys(["source", *map(str.lower, methods or METHODS)])
    ]
    plans = [make_plan(request, str(store or ""), device, dry_run=dry_run) for request in requests]
    url, name = plans[0].run.store, key_of([request.id for request in requests])
    inputs = [read for plan in plans for read in plan.inputs]
    folder, where = destination(out, name, overwrite, url, inputs) if out and not dry_run else None, Store(url)
    for request in () if dry_run else requests:
        request.record(where, outline(request))  # so that `resume` also finds those that never started
    runs, evaluations = [], []
    with nullcontext() if dry_run else prefect_server():
        for number, plan in enumerate(plans, 1):
            log.info("Run %d of %d: %s", number, len(plans), plan.recipe.method)
            try:
                runs.append(describe(plan.request, where, outputs := outputs_of(plan), None))
                evaluations += [output for output in outputs if output.name == "evaluate"]
            except Exception as error:
                runs.append(Adaptation(prompt=plan.request.prompt, method=plan.recipe.method, error=message_of(error)))
        rows = [_row(run) for run in runs]
        if dry_run or not evaluations:
            return Comparison(rows=rows, runs=runs)
        (made,) = run_flow(compare_evaluations, plans[0].run.model_copy(update={"id": ""}), rows, evaluations)
    places = deliver(made.files, where, folder)
    return Comparison(
        rows=rows,
        runs=runs,
        table=places["table.csv"],
        figures=[place for name, place in places.items() if name.endswith(".png")],
        study=[place for name, place in places.items() if name.startswith("study/")],
        study_key=places["study-key.csv"],
    )


def _row(run: Adaptation) -> dict[str, Any]:
    """`seconds` is what one more prompt would cost, without measuring it."""
    own = [stage for stage in run.stages if stage.name not in (*SHARED_STAGES, "evaluate", "export", "report")]
    return (
        {"prompt": run.prompt, "method": run.method}
        | {name: run.metrics.get(name) for name in COLUMNS}
        | {"seconds": round(sum(stage.seconds or 0 for stage in own)), "run": run.run, "error": run.error}
    )
