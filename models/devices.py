"""Where models run, in what precision, and how to keep a GPU from waiting for the host."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor, nn

from podia.errors import InputError, PodiaError

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")
CPU = torch.device("cpu")


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or by default the GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if name not in known:
        raise InputError(f"There is no device {name!r} on this machine. Choose from: {', '.join(known)}.")
    return torch.device(name)


@cache
def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 on GPUs that have it, and float32 elsewhere. Its range is float32's, so nothing overflows."""
    has_it = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_it else torch.float32


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16)


def working_dtype(device: torch.device) -> torch.dtype:
    """What autocast would compute in here."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


@contextmanager
def tensor_cores() -> Iterator[None]:
    """Lets a GPU's float32 matrix products use TF32, as its convolutions do by default."""
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def place(module: M, device: torch.device, dtype: torch.dtype = torch.float32) -> M:
    """Moves a module, with its convolutions channels-last."""
    # Not the module's own `to`, on which diffusers warns about parts that these models do not have.
    nn.Module.to(module, device)
    return nn.Module.to(module, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `to`, but without waiting for the GPU to finish what it was given before."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=device.type == "cuda")


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the CPU. The function returned waits for that copy alone, and any thread may call it."""
    if tensor.is_cpu:
        return lambda: tensor
    copy, done = tensor.to(CPU, non_blocking=True), torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        done.synchronize()
        return copy

    return wait


def points_per_call(device: torch.device) -> int:
    """How many points to ask a field about at once: enough to fill a GPU, and few enough for a CPU's cache."""
    return 2**22 if device.type == "cuda" else 2**16


@dataclass
class Batch:
    """How many rows go through a model at once: halved, for good, whenever the GPU's free memory is too little."""

    size: int
    least: int = 1

    def fit(self, work: Callable[[int], T]) -> T:
        """Calls `work` with the size. It must be safe to start again."""
        while True:
            try:
                return work(self.size)
            except torch.OutOfMemoryError as error:
                if self.size <= self.least:
                    raise PodiaError(f"The GPU has too little free memory for even {self.size} at once.") from error
            self.size = max(self.least, (self.size + 1) // 2)
            logging.getLogger("podia").info("The GPU's memory is full; going on with %d at once", self.size)
            torch.cuda.empty_cache()

    def over(self, count: int, work: Callable[[slice], T]) -> Iterator[T]:
        """Calls `work` on consecutive slices of `count` rows."""
        done = 0
        while done < count:
            yield self.fit(lambda size, start=done: work(slice(start, start + size)))  # type: ignore[misc]
            done += self.size
