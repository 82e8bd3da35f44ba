"""Which stages are running, on any machine: each keeps a small file fresh in the store."""

import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import psutil
from pydantic import BaseModel

from podia.storage.store import Store

FOLDER = "heartbeats"
BEAT_SECONDS = 15.0
DEAD_SECONDS = 90.0  # long enough for a few lost beats, and for clocks that differ a little
POLL_SECONDS = 2.0
PRUNE = "prune"  # as an address

_log = logging.getLogger("podia")


class Heartbeat(BaseModel):
    name: str
    address: str  # of the entry being made
    needs: list[str]  # paths of the files that it reads
    machine: str
    process: int
    started: float
    latest: float
    flow_run: str | None = None  # Prefect's id

    @property
    def is_alive(self) -> bool:
        return time.time() - self.latest < DEAD_SECONDS and (self.machine != _machine() or _runs(self.process))


def _machine() -> str:
    """Within which a process id means one process. Machines and containers can share a host name."""
    if sys.platform != "linux":
        return socket.gethostname()
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{Path('/proc/self/ns/pid').readlink()}"


def _runs(process: int) -> bool:
    try:
        return bool(psutil.Process(process).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _beats(store: Store) -> list[Heartbeat]:
    """The earliest first."""
    beats = (store.record(path, Heartbeat) for path in store.children(FOLDER))
    return sorted(filter(None, beats), key=lambda beat: (beat.started, beat.name))


def running(store: Store) -> list[Heartbeat]:
    return [beat for beat in _beats(store) if beat.is_alive]


def maybe_running(store: Store, now: datetime) -> list[Heartbeat]:
    """By the store's own clock, which reads `now`, so that no machine's matters."""
    return [beat for beat in _beats(store) if _may_be_alive(store, beat, now)]


def stale(store: Store, now: datetime) -> list[str]:
    """Paths of the heartbeats that are not `maybe_running`."""
    beats = {path: store.record(path, Heartbeat) for path in store.children(FOLDER)}
    return [path for path, beat in beats.items() if beat and not _may_be_alive(store, beat, now)]


def _may_be_alive(store: Store, beat: Heartbeat, now: datetime) -> bool:
    if beat.machine == _machine():
        return _runs(beat.process)
    try:
        return (now - store.modified(beat.name)).total_seconds() < DEAD_SECONDS
    except FileNotFoundError:
        return False


@contextmanager
def pruning(store: Store) -> Iterator[tuple[datetime, list[Heartbeat]]]:
    """Yields the store's time, and the stages that may be running. Any other stage waits for the block to end.

    Each side writes its heartbeat before it reads the other's, so they cannot both miss each other.
    """
    with _beating(store, PRUNE) as own:
        now = store.modified(own.name)
        yield now, [beat for beat in maybe_running(store, now) if beat.address != PRUNE]


def settle(store: Store) -> None:
    """Waits until each stage on another machine has beaten again or gone stale. Until then a lost one looks alive."""
    if doubtful := [beat for beat in running(store) if beat.machine != _machine()]:
        _log.info("Checking whether the runs on other machines are alive, for up to %.0f s", DEAD_SECONDS)
    while doubtful := [beat for beat in running(store) if beat in doubtful]:
        time.sleep(POLL_SECONDS)


@contextmanager
def claim(store: Store, address: str, needs: Sequence[str] = (), flow_run: str | None = None) -> Iterator[set[str]]:
    """Beats for the block, which starts once any prune has ended, and no earlier run is making the same entry.

    The second only saves work. Two runs that miss each other are kept apart by their digests and manifests.
    It yields the flow runs that died while making this entry.
    """
    with _beating(store, address, needs, flow_run) as own:

        def is_ahead(other: Heartbeat) -> bool:
            return other.address == address and (other.started, other.name) < (own.started, own.name)

        prunes = [beat for beat in _beats(store) if beat.address == PRUNE]
        while prunes:
            alive = {beat.name for beat in maybe_running(store, store.modified(own.name))}
            if prunes := [beat for beat in prunes if beat.name in alive]:
                time.sleep(POLL_SECONDS)
        if any(map(is_ahead, running(store))):
            _log.info("%s: waiting for another run that is making it", address.partition("/")[0])
            while any(map(is_ahead, running(store))):
                time.sleep(POLL_SECONDS)
        dead = [other for other in _beats(store) if other.address == address and not other.is_alive]
        yield {other.flow_run for other in dead if other.flow_run and other.flow_run != flow_run}


@contextmanager
def _beating(store: Store, address: str, needs: Sequence[str] = (), flow_run: str | None = None) -> Iterator[Heartbeat]:
    now, name, stop = time.time(), f"{FOLDER}/{uuid.uuid4().hex}.json", threading.Event()
    whose = {"machine": _machine(), "process": os.getpid(), "flow_run": flow_run}
    own = Heartbeat(name=name, address=address, needs=list(needs), started=now, latest=now, **whose)

    def beat() -> None:
        while not stop.wait(BEAT_SECONDS):
            with suppress(Exception):  # the stage itself reports a store that is away
                store.write_record(name, own.model_copy(update={"latest": time.time()}))

    store.write_record(name, own)
    (heart := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield own
    finally:
        stop.set()
        heart.join(POLL_SECONDS)
        with suppress(Exception):  # left behind, it goes stale by itself
            store.fs.rm_file(store.locate(name))
