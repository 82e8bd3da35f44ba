"""What a failed stage leaves behind: a plain message, and no model."""

import gc
import traceback
from collections.abc import Callable
from typing import TypeVar

import torch

from podia.errors import DivergedError, PodiaError

T = TypeVar("T")
_NO_ROOM = ("No space left on device", "Disk quota exceeded")  # as text, because safetensors drops the number


def releasing_models(stage: str, work: Callable[[], T]) -> T:
    """Prefect holds on to a failed task's exception, whose frames would keep the models alive."""
    try:
        return work()
    except Exception as error:
        error.add_note(f"in the {stage} stage")
        cause: BaseException | None = error
        while cause:
            cause.add_note("".join(traceback.format_tb(cause.__traceback__)).rstrip())
            cause.__traceback__, cause = None, cause.__cause__ or cause.__context__
        if isinstance(error, DivergedError):
            error.args = (f"The {stage} stage failed. {error}",)
        raise
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def plainly(error: Exception) -> Exception:
    """The same failure in words that name its cure, where it is the machine's and not a fault of ours."""
    if isinstance(error, torch.OutOfMemoryError):
        return PodiaError("The GPU ran out of memory. Stop what else is using it, and `podia resume` goes on.")
    if not isinstance(error, PodiaError) and any(words in str(error) for words in _NO_ROOM):
        return PodiaError("The store's disk, or TMPDIR's, is full. Make room, and `podia resume` goes on.")
    return error
