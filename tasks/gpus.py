"""One stage to a GPU. The locks are the operating system's, so a run that dies frees its GPUs at once."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from podia.tasks.progress import log

POLL_SECONDS = 1.0


@contextmanager
def hold_devices(name: str, count: int = 1) -> Iterator[list[torch.device]]:
    """`cuda` stands for whichever GPUs are free first."""
    if (device := torch.device(name)).type != "cuda":
        yield [device] * count
        return
    indices = range(torch.cuda.device_count()) if device.index is None else [device.index]
    # By UUID, because each process may number the GPUs in its own way.
    names = [f"gpu-{torch.cuda.get_device_properties(index).uuid}" for index in indices]
    with hold_any(names, count) as held, torch.cuda.device(indices[held[0]]):
        yield [torch.device("cuda", indices[place]) for place in held]


@contextmanager
def hold_any(names: Sequence[str], count: int) -> Iterator[list[int]]:
    """Waits until `count` of these are free together, and yields their places in `names`."""
    locks = [FileLock(Path(tempfile.gettempdir(), f"podia.{name}.lock"), mode=0o666) for name in names]
    waited = False
    while True:
        with ExitStack() as holding:
            held: list[int] = []
            for place, lock in enumerate(locks):
                with suppress(Timeout):
                    if len(held) < count:
                        holding.enter_context(lock.acquire(blocking=False))
                        held.append(place)
            if len(held) == count:
                yield held
                return
        if not waited:
            log.info("Waiting for a GPU that another run is using")
        waited = True
        time.sleep(POLL_SECONDS)
