"""Riding out a store that is away for a while."""

import errno
import logging
import time
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from podia.errors import PodiaError

P = ParamSpec("P")
T = TypeVar("T")

WAITS = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60)  # seconds, five minutes in all
_ANSWERS = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_MISTAKES = (PodiaError, ValueError, TypeError, LookupError, NotImplementedError)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def patient(operation: Callable[P, T]) -> Callable[P, T]:
    """Tries again after any error that waiting could cure. Each file system has its own, so it lists the others."""

    @wraps(operation)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        waits = list(WAITS)
        while True:
            try:
                return operation(*args, **kwargs)
            except (*_ANSWERS, *_MISTAKES):
                raise
            except Exception as error:
                if isinstance(error, OSError) and error.errno in _NO_ROOM:
                    raise
                # Only its kind, because its text may hold a signed address.
                trouble = f"The store does not answer ({type(error).__name__})."
                if not waits:
                    raise PodiaError(f"{trouble} Once it does, `podia resume` goes on.") from error
                logging.getLogger("podia").warning("%s Trying again in %d s", trouble, waits[0])
            time.sleep(waits.pop(0))

    return call
