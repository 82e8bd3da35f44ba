"""Reading and writing while the models compute."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

S = TypeVar("S")
T = TypeVar("T")


def in_threads(work: Callable[[S], T], items: Iterable[S]) -> list[T]:
    """For codecs, hashes and transfers, all of which let other threads run."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(work, items))


def read_ahead(items: Iterable[T]) -> Iterator[T]:
    """Makes each item while the one before it is in use."""
    source = ([item] for item in items)
    with ThreadPoolExecutor(1) as reader:
        coming: Future[list[T]] = reader.submit(next, source, [])
        while ready := coming.result():
            coming = reader.submit(next, source, [])
            yield ready.pop()


class Background:
    """Does one piece of work at a time, in order. A failure is raised by the next call, or on leaving."""

    def __init__(self) -> None:
        self.worker = ThreadPoolExecutor(1)
        self.pending: Future[None] | None = None

    def start(self, work: Callable[..., None], *arguments: Any) -> None:
        """Waits for the piece before, so that unfinished work never piles up in memory."""
        self.wait()
        self.pending = self.worker.submit(work, *arguments)

    def wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            pending.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self.worker.shutdown()  # finished work is kept, whatever failed after it
        if not failure:
            self.wait()
