"""Commands that compare methods, and that move datasets."""

from pathlib import Path

from cyclopts import App

import podia
from podia.cli.options import (
    Debias,
    DryRun,
    Fast,
    Json,
    Overwrite,
    Setup,
    StoreUrl,
    Texts,
    app,
    quoted,
    records,
    report,
    table,
)
from podia.errors import PodiaError

SHOWN_COLUMNS = ("method", "text_match", "diversity", "yaw_error_deg", "flatness", "shape_error", "seconds")

app.command(dataset := App(name="dataset", help="Move datasets between the store and EG3D's layout.", sort_key=14))


@app.command(sort_key=7)
def compare(
    *prompts: str,
    method: Texts = (),
    subclass: Texts = (),
    debias: Debias = False,
    fast: Fast = False,
    setup: Setup = Setup(),
    dry_run: DryRun = False,
    out: str | None = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Run methods side by side, for a table, figures and a user study's sheets. Run it again to resume.

    Args:
        prompts: Subjects, such as "a horse".
        method: podia, sd, dgd, ppd, datid3d, nada, hyperdomainnet or styleganfusion; repeat it. By default all.
        subclass: A kind of the subject, if there is one prompt; repeat it.
        out: A folder to copy the results to.
    """
    result = podia.compare(
        prompts,
        methods=method,
        subclasses=subclass,
        debias=debias,
        fast=fast,
        dry_run=dry_run,
        out=out,
        overwrite=overwrite,
        **setup.keywords(),
    )
    lines = [["prompt", "method", "would run"] if dry_run else ["prompt", *SHOWN_COLUMNS]]
    for row, run in zip(result.rows, result.runs, strict=True):
        pending = [str(run.method), ", ".join(stage.name for stage in run.stages if stage.status == "pending")]
        figures = ["-" if row[name] is None else str(row[name]) for name in SHOWN_COLUMNS]
        lines.append([quoted(run.prompt), *(pending if dry_run else figures)])
    failed = [f"{run.method} failed on {quoted(run.prompt)}: {run.error}" for run in result.runs if run.error]
    places = filter(None, [result.table, *result.figures, *result.study, result.study_key])
    report(json, result.model_dump(mode="json"), [*table(lines), *failed, *places])
    if failed:
        raise PodiaError(f"{len(failed)} of {len(result.runs)} runs failed.")


@app.command(sort_key=8)
def votes(key: Path, /, *files: Path, json: Json = False) -> None:
    """Average the votes of a user study.

    Args:
        key: The study-key.csv that compare wrote.
        files: Filled-in copies of its votes.csv.
    """
    rows = podia.votes(key, files)
    report(json, {"rows": rows}, records(rows))


@dataset.command(name="import")
def import_(source: str, /, *, store: StoreUrl = None, dry_run: DryRun = False, json: Json = False) -> None:
    """Copy pictures, with their cameras and captions, into the store, and print their URI there.

    Args:
        source: A folder or zip, which may hold EG3D's dataset.json.
    """
    made = podia.import_dataset(source, store=store, dry_run=dry_run)
    report(json, made.model_dump(mode="json"), [f"{made.status}: {made.uri}" if dry_run else made.uri])


@dataset.command
def export(dataset: str, /, *, out: str, store: StoreUrl = None, json: Json = False) -> None:
    """Write a dataset in EG3D's layout.

    Args:
        dataset: Its URI in the store, or a run's id or prompt for that run's target set.
        out: A new folder, or a name that ends in .zip.
    """
    path = podia.export_dataset(dataset, out, store=store)
    report(json, {"dataset": path}, [path])
