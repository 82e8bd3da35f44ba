"""Progress and time left: a bar on a terminal, and a log line now and then elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

LOG_SECONDS = 20.0

log = logging.getLogger("podia")
log.setLevel(logging.INFO)
console = Console(stderr=True)


@contextmanager
def progress(
    label: str, total: int, observe: Callable[[str, float], None] = lambda label, share: None
) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the amount done so far. `observe` hears of it now and then."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=total)
        first: tuple[float, int] | None = None  # work that was resumed does not count toward the pace
        logged = time.monotonic()

        def report(done: int) -> None:
            nonlocal first, logged
            now = time.monotonic()
            if first is None:
                first = (now, done)
                bar.reset(task, completed=done)
            bar.update(task, completed=done)
            if now - logged >= LOG_SECONDS and done > first[1]:
                left = timedelta(seconds=round((total - done) * (now - first[0]) / (done - first[1])))
                observe(status := f"{label}: {done} of {total}, {left} left", done / total)
                if not console.is_terminal:
                    log.info("%s", status)
                logged = now

        yield report
        observe(f"{label}: done", 1)
