"""What a store can do without: only files that are provably podia's, and provably unwanted."""

import logging
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from datetime import datetime, timedelta

from podia.storage import heartbeats, runs
from podia.storage.background import in_threads
from podia.storage.heartbeats import Heartbeat
from podia.storage.keys import key_of
from podia.storage.manifest import MANIFEST, Manifest
from podia.storage.store import Store

_PARTIAL = r"\.partial-[0-9a-f]{32}"
_ENTRY = re.compile(
    r"(?P<address>(?P<stage>[a-z][a-z0-9-]*)(?:/shards|/checkpoints)?/[0-9a-f]{16})"
    rf"/(?:manifest\.json|{_PARTIAL}|(?P<attempt>[0-9a-f]{{16}})/(?P<name>.+))"
)
_log = logging.getLogger("podia")


def is_in_use(store: Store) -> bool:
    """Whether podia has ever written here."""
    return any(_ENTRY.fullmatch(path) or path.startswith(("runs/", "heartbeats/")) for path in store.sizes())


def leftovers(store: Store, kept_for: timedelta, now: datetime, beats: Sequence[Heartbeat]) -> dict[str, int]:
    """Paths and sizes. `now` is by the store's clock, and `beats` are those of every stage that may be running."""
    sizes, busy = store.sizes(), {beat.address.partition("/")[0] for beat in beats}
    entries = {path: match for path in sizes if (match := _ENTRY.fullmatch(path)) and match["stage"] not in busy}
    stages = {match["stage"] for match in entries.values()}
    # Asked for by name too, because a listing does not enter a folder that is a link.
    addresses = {match["address"] for match in entries.values()} | {
        address for stage in stages for address in store.children(stage) if _ENTRY.fullmatch(f"{address}/{MANIFEST}")
    }
    sound, damaged = _manifests(store, sorted(addresses), sizes)
    needed = {path for beat in beats for path in beat.needs}
    needed |= {file.path for address, found in sound.items() if not _is_part(address) for file in found.files.values()}
    doubted = {address.partition("/")[0] for address in damaged if not _is_part(address)}

    def is_spent(address: str) -> bool:
        """Of a shard or a checkpoint."""
        stage, part = address.partition("/")[0], sound[address]
        if stage in doubted or any(file.path in needed for file in part.files.values()):
            return False
        is_finished = part.spec.model_copy(update={"stage": stage}).address in sound
        return is_finished or store.modified(f"{address}/{MANIFEST}") <= now - kept_for

    unwanted = [path for path in entries if re.fullmatch(_PARTIAL, path.rpartition("/")[2])]
    for address in filter(is_spent, filter(_is_part, sound)):
        own = (file.path for file in sound[address].files.values() if file.path.startswith(f"{address}/"))
        unwanted += [f"{address}/{MANIFEST}", *own]
    needed |= {file.path for found in sound.values() for file in found.files.values()}
    unwanted += _replaced_attempts(store, entries, sound, needed)
    unwanted += heartbeats.stale(store, now)
    unwanted += () if beats else _abandoned_runs(store, now, kept_for, damaged)
    return {path: sizes[path] for path in unwanted if path in sizes}


def _is_part(address: str) -> bool:
    return address.count("/") == 2


def _manifests(store: Store, addresses: Sequence[str], listed: Container[str]) -> tuple[dict[str, Manifest], set[str]]:
    """Those that belong at their address and whose files are all there, and the addresses of the others."""

    def exists(path: str) -> bool:
        return path in listed or store.exists(path)

    def is_sound(address: str, found: Manifest | None) -> bool:
        files = found.files.values() if found and found.spec.address == address else ()
        return bool(files) and all(exists(file.path) for file in files)

    present = [address for address in addresses if exists(f"{address}/{MANIFEST}")]
    read = dict(zip(present, in_threads(store.manifest, present), strict=True))
    verdicts = dict(zip(present, in_threads(lambda address: is_sound(address, read[address]), present), strict=True))
    damaged = {address for address in present if not verdicts[address]}
    for address in sorted(damaged):
        _log.warning("Kept %s: its manifest is damaged, or lists a file that is missing.", store.uri(address))
    return {address: found for address, found in read.items() if found and verdicts[address]}, damaged


def _replaced_attempts(
    store: Store, entries: dict[str, re.Match[str]], sound: dict[str, Manifest], needed: set[str]
) -> Iterator[str]:
    """An attempt's folder is named by its files' digests, which proves that podia wrote all of it."""
    attempts: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for path, match in entries.items():
        if match["attempt"] and not re.fullmatch(_PARTIAL, path.rpartition("/")[2]):
            attempts[match["address"], match["attempt"]][match["name"]] = path
    for (address, attempt), paths in attempts.items():
        if not needed.isdisjoint(paths.values()):
            continue
        if address not in sound:
            _log.warning("Kept %s: no sound manifest replaces it.", store.uri(f"{address}/{attempt}"))
        elif key_of(dict(zip(paths, in_threads(store.sha256, paths.values()), strict=True))) != attempt:
            _log.warning("Kept %s: its files are not just those that podia wrote.", store.uri(f"{address}/{attempt}"))
        else:
            yield from paths.values()


def _abandoned_runs(store: Store, now: datetime, kept_for: timedelta, damaged: set[str]) -> Iterator[str]:
    """A run between two stages has no heartbeat, so a record that was just written always stays."""
    deadline = now - max(kept_for, timedelta(seconds=heartbeats.DEAD_SECONDS))
    for run in runs.records(store):
        addresses = set(run.stages.values())
        reached_the_end = all(at and store.exists(at) and (at in damaged or store.manifest(at)) for at in addresses)
        if not reached_the_end and store.modified(runs.path_of(run.id)) <= deadline:
            yield runs.path_of(run.id)
