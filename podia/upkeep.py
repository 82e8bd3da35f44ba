"""Looking at a store and its runs, and tidying it."""

import threading
import webbrowser
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime, timedelta

from podia.errors import InputError
from podia.places import Place
from podia.storage.background import in_threads
from podia.storage.heartbeats import Heartbeat, maybe_running, pruning
from podia.storage.leftovers import is_in_use, leftovers
from podia.storage.manifest import MANIFEST
from podia.storage.runs import RunSummary, summaries
from podia.storage.store import Store, readable_store


def runs(store: Place | None = None) -> list[RunSummary]:
    """The oldest first."""
    return summaries(readable_store(store))


def prune(store: Place | None = None, *, keep_days: float = 7, dry_run: bool = False) -> dict[str, int]:
    """Removes what no finished or running stage needs, and returns each removed file's size.

    The shards and checkpoints of an unfinished stage stay for `keep_days`, so that it can be resumed.
    """
    if not 0 <= keep_days < 10_000:
        raise InputError(f"keep_days must be from 0 to 9999, not {keep_days}.")
    where = readable_store(store)
    if not is_in_use(where):
        return {}
    with _beside_other_runs(where, dry_run) as (now, beats):
        found = leftovers(where, timedelta(days=keep_days), now, beats)
        for manifests in () if dry_run else (True, False):  # those first, so that none is left listing missing files
            in_threads(where.remove, [path for path in found if path.endswith(f"/{MANIFEST}") == manifests])
    return {where.uri(path): size for path, size in found.items()}


def _beside_other_runs(store: Store, dry_run: bool) -> AbstractContextManager[tuple[datetime, list[Heartbeat]]]:
    """A dry run writes nothing, so it goes by this machine's clock."""
    now = datetime.now(UTC)
    return nullcontext((now, maybe_running(store, now))) if dry_run else pruning(store)


def ui(*, port: int = 4200, browser: bool = True) -> None:
    """Opens Prefect's UI on every past run. With no server configured, it runs one until it is stopped."""
    from podia.flows.server import prefect_server
    from podia.tasks.progress import log

    with prefect_server(port) as server:
        log.info("The UI is at %s", server.ui)
        if browser:
            webbrowser.open(f"{server.ui}/runs")
        if server.is_ours:
            threading.Event().wait()
