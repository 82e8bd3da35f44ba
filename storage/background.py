"""Reading and writing while the models compute."""

from collections import deque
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
    """Does up to `width` pieces of work at a time. A failure is raised by a later call, or on leaving."""

    def __init__(self, width: int = 1) -> None:
        self.workers, self.width = ThreadPoolExecutor(width), width
        self.pending: deque[Future[None]] = deque()

    def start(self, work: Callable[..., None], *arguments: Any) -> None:
        """Waits for a free worker, so that unfinished work never piles up in memory."""
        while self.pending and (len(self.pending) == self.width or self.pending[0].done()):
            self.pending.popleft().result()
        self.pending.append(self.workers.submit(work, *arguments))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self.workers.shutdown()  # finished work is kept, whatever failed after it
        for piece in () if failure else self.pending:
            piece.result()
