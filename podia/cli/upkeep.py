"""Commands that look after a store, a server or a machine."""

from pathlib import Path

from rich.filesize import decimal

import podia
from podia.cli.options import Device, Flag, Json, OutFolder, Port, Setup, StoreUrl, Texts, app, quoted, report, table
from podia.errors import InputError


@app.command(sort_key=4)
def runs(*, store: StoreUrl = None, json: Json = False) -> None:
    """List a store's runs, with their stages and sizes."""
    from podia.storage.store import readable_store

    found, lines = podia.runs(store), []
    for run in found:
        asked = f"{run.asked.astimezone():%Y-%m-%d %H:%M}"
        stages = (f"{s.name} {decimal(s.bytes) if s.status == 'finished' else s.status}" for s in run.stages)
        lines.append(f"{run.id}  {asked}  {run.status:<10}  {quoted(run.prompt)} by {run.method}")
        lines.append("    " + ", ".join(f"{key}={value!r}" for key, value in run.options.items()))
        lines.append("    " + ", ".join(stages))
        if run.status == "failed" and run.error:
            lines.append(f"    {quoted(run.error)}")
    document = {"runs": [run.model_dump(mode="json") for run in found]}
    report(json, document, lines or [f"There are no runs in {readable_store(store).uri()}."])


@app.command(sort_key=5)
def ui(*, port: Port = 4200, no_browser: Flag = False) -> None:
    """Open Prefect's UI on every past run.

    Args:
        no_browser: Only print the address.
    """
    podia.ui(port=port, browser=not no_browser)


@app.command(sort_key=6)
def prune(*, store: StoreUrl = None, keep_days: float = 7, dry_run: Flag = False, json: Json = False) -> None:
    """Remove what no finished or running stage needs.

    Args:
        keep_days: How long the shards and checkpoints of a stopped run stay, so that it can be resumed.
        dry_run: Only list the files.
    """
    files = podia.prune(store, keep_days=keep_days, dry_run=dry_run)
    total = f"{'Would remove' if dry_run else 'Removed'} {len(files)} files, {decimal(sum(files.values()))}."
    report(json, {"files": files}, [*(files if dry_run else ()), total])


@app.command(sort_key=19)
def doctor(*, setup: Setup = Setup(), json: Json = False) -> None:
    """Check the device, the store, the Prefect server and a preset's models. It downloads nothing."""
    checks = podia.doctor(**setup.keywords())
    rows = [("ok" if check.ok else "FAILED", check.name, check.detail) for check in checks]
    report(json, {"checks": [check.model_dump() for check in checks]}, table(rows))
    if failed := [check.name for check in checks if not check.ok]:
        raise InputError(f"These need attention: {', '.join(failed)}.")


@app.command(sort_key=20)
def bench(*rows: str, preset: str = "full", no_peers: Flag = False, device: Device = None, json: Json = False) -> None:
    """Time the stages on this machine. It needs no network.

    Args:
        rows: finetune, fast, translate, ppd, render, mesh, prompt or cgnerf. By default all.
        preset: full (the published sizes, with random weights; needs a GPU) or mini.
        no_peers: Leave out diffusers and plain PyTorch, which take most of the time.
    """
    results = podia.benchmark(rows, preset=preset, peers=not no_peers, device=device)
    report(json, results, [f"{name:<44}{value}" for name, value in results.items() if value is not None])


@app.command(sort_key=21)
def rebuild_mini(
    *,
    out: OutFolder,
    part: Texts = (),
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
    report(json, {"models": out}, [out])
