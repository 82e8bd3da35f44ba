"""Commands that run flows."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import podia
from podia.cli.options import (
    Debias,
    Device,
    DryRun,
    Fast,
    Force,
    Json,
    Overrides,
    Overwrite,
    Port,
    Preview,
    Setup,
    StoreUrl,
    Texts,
    app,
    quoted,
    report,
    settings_of,
    table,
)
from podia.errors import PodiaError

if TYPE_CHECKING:
    from podia.results import Outcome, Stage

HEADLINES = ("text_match", "diversity", "detail", "yaw_error_deg", "flatness", "holes")


@app.command(sort_key=0)
def adapt(
    prompt: str,
    /,
    *,
    subclass: Texts = (),
    debias: Debias = False,
    method: str | None = None,
    instance: int | None = None,
    dataset: str | None = None,
    template: str | None = None,
    preview: Preview = False,
    fast: Fast = False,
    setup: Setup = Setup(),
    force: Force = (),
    dry_run: DryRun = False,
    out: str | None = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Adapt a 3D generator to a prompt. Run it again to resume.

    Args:
        prompt: A subject, such as "a horse".
        subclass: A kind of the subject; repeat it. Each gets an equal share of the targets.
        method: podia (the default), sd, dgd, ppd, datid3d, nada, hyperdomainnet or styleganfusion.
        instance: Follow the look of one target in the preview: 1 to 8, from the left.
        dataset: Fine-tune on these pictures of heads: a folder, a zip or a URI in the store. Cameras are optional.
        template: The text around the subject, with {} in its place.
        out: A folder to copy the results to.
    """
    result = podia.adapt(
        prompt,
        subclasses=subclass,
        method=method,
        instance=instance,
        dataset=dataset,
        debias=debias,
        preview=preview,
        fast=fast,
        force=force,
        dry_run=dry_run,
        out=out,
        overwrite=overwrite,
        **setup.keywords(None if template is None else {"prompts.template": template}),
    )
    places = {
        "report": result.report,
        "preview": result.preview,
        "generator": result.generator,
        "sheet": result.contact_sheet,
        "turntable": result.turntable,
    }
    rows = [
        *((stage.name, stage.status + (_about([stage]) if dry_run else "")) for stage in result.stages),
        *((name, place) for name, place in places.items() if place),
        *(("mesh", place) for place in result.meshes),
        *((name, result.metrics[name]) for name in HEADLINES if result.metrics.get(name) is not None),
        *(("problem", problem) for problem in result.metrics.get("problems", ())),
        *(("licence", licence) for licence in result.licences),
    ]
    report(json, result.model_dump(mode="json"), [f"{name:<16}{value}" for name, value in rows])


@app.command(sort_key=1)
def batch(
    file: Path,
    /,
    *,
    debias: Debias = False,
    preview: Preview = False,
    fast: Fast = False,
    setup: Setup = Setup(),
    dry_run: DryRun = False,
    out: str | None = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Adapt to each prompt in a file, now. One failure does not stop the rest.

    Args:
        file: One prompt a line, or a CSV with the columns prompt and perhaps subclasses, seed and cron.
        out: A folder to copy the results to, in a folder for each prompt.
    """
    results = podia.batch(
        file,
        debias=debias,
        preview=preview,
        fast=fast,
        dry_run=dry_run,
        out=out,
        overwrite=overwrite,
        **setup.keywords(),
    )
    _report_outcomes(results, dry_run, json)


@app.command(sort_key=2)
def resume(
    run: str | None = None,
    /,
    *,
    overrides: Overrides = (),
    store: StoreUrl = None,
    device: Device = None,
    dry_run: DryRun = False,
    out: str | None = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Go on with runs that stopped, from their last shard or checkpoint.

    Args:
        run: An id or a prompt, as `podia runs` lists them. By default every unfinished run.
        out: A folder to copy the results to, in a folder for each prompt.
    """
    results = podia.resume(
        run, settings=settings_of(overrides), store=store, device=device, dry_run=dry_run, out=out, overwrite=overwrite
    )
    _report_outcomes(results, dry_run, json)


@app.command(sort_key=3)
def serve(
    file: Path | None = None,
    /,
    *,
    debias: Debias = False,
    preview: Preview = False,
    fast: Fast = False,
    setup: Setup = Setup(),
    port: Port = 4200,
) -> None:
    """Deploy each prompt in a file, and run it now or on its schedule, until stopped.

    Args:
        file: As for batch. Without one, start prompts from the UI.
    """
    podia.serve(file, debias=debias, preview=preview, fast=fast, port=port, **setup.keywords())


def _about(stages: Sequence["Stage"]) -> str:
    """How long the pending ones should take."""
    estimates = [stage.seconds for stage in stages if stage.status == "pending"]
    known = timedelta(seconds=round(sum(filter(None, estimates))))
    if None in estimates:
        return f", over {known}" if known >= timedelta(minutes=1) else ", time not known yet"
    return f", about {known}" if estimates else ""


def _report_outcomes(results: Sequence["Outcome"], dry_run: bool, json: bool) -> None:
    from podia.flows.request import SHARED_STAGES

    rows: list[tuple[str, ...]] = []
    pending: list[Stage] = []
    for result in results:
        counted = {stage.name for stage in pending} & set(SHARED_STAGES)  # an earlier prompt would run these
        work = [stage for stage in result.stages if stage.status != "cached" and stage.name not in counted]
        pending += [stage for stage in work if stage.status == "pending"]
        done = f"{'would run' if dry_run else 'ran'} {', '.join(stage.name for stage in work)}{_about(work)}"
        outcome = f"failed: {result.error}" if result.error else done if work else "cached"
        rows.append((result.run or "", quoted(result.prompt), outcome))
    failures = sum(bool(result.error) for result in results)
    total = f"Runs: {len(results)}, failed: {failures}{_about(pending)}"
    report(json, {"runs": [result.model_dump(mode="json") for result in results]}, [*table(rows), total])
    if failures:
        raise PodiaError(f"{failures} of {len(results)} runs failed.")
