"""What a store can do without."""

import re
from datetime import UTC, datetime, timedelta

from podia.storage import heartbeats, runs
from podia.storage.background import in_threads
from podia.storage.manifest import MANIFEST
from podia.storage.store import Store

# Only paths that podia itself would write are ever candidates, so that a user's own files are safe.
_ENTRY = re.compile(
    r"(?P<address>(?P<stage>[a-z]+(?:-[a-z]+)*)(?P<part>/shards|/checkpoints)?/[0-9a-f]{16})"
    r"/(?:manifest\.json|\.partial-[0-9a-f]{32}|[0-9a-f]{16}/.+)"
)
_HEARTBEAT = re.compile(heartbeats.FOLDER + r"/(?:[0-9a-f]{32}\.json|\.partial-[0-9a-f]{32})")


def leftovers(store: Store, kept_for: timedelta) -> dict[str, int]:
    """Paths and sizes: of files that no manifest lists, and of unfinished work that has lain longer than `kept_for`."""
    sizes, deadline = store.sizes(), datetime.now(UTC) - kept_for
    entries = {path: match for path in sizes if (match := _ENTRY.fullmatch(path))}
    parts = {match["address"]: match["part"] for path, match in entries.items() if path.endswith(f"/{MANIFEST}")}
    manifests = dict(zip(parts, in_threads(store.manifest, parts), strict=True))
    listed = {address: {file.path for file in found.files.values()} for address, found in manifests.items() if found}
    beats = heartbeats.running(store)  # last, so that whatever began during the listing is seen
    needed = {path for beat in beats for path in beat.needs}
    needed |= {path for address, paths in listed.items() if not parts[address] for path in paths}

    def is_worth_keeping(address: str) -> bool:
        if not parts[address] or listed[address] & needed:
            return True
        finished = manifests[address].spec.model_copy(update={"stage": address.partition("/")[0]}).address  # type: ignore[union-attr]
        return finished not in listed and store.modified(f"{address}/{MANIFEST}") > deadline

    for address in filter(is_worth_keeping, listed):
        needed |= {f"{address}/{MANIFEST}", *listed[address]}
    busy = {beat.address.partition("/")[0] for beat in beats}
    unneeded = [path for path, match in entries.items() if path not in needed and match["stage"] not in busy]
    unneeded += [path for path in sizes if _HEARTBEAT.fullmatch(path) and _is_stale(store, path)]
    stopped = (run for run in runs.summaries(store) if run.status in ("failed", "unfinished") and run.asked < deadline)
    return {path: sizes[path] for path in [*unneeded, *(runs.path_of(run.id) for run in stopped)] if path in sizes}


def _is_stale(store: Store, path: str) -> bool:
    beat = store.record(path, heartbeats.Heartbeat)
    return bool(beat and not beat.is_alive)
