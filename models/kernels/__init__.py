"""Triton kernels. Each stands in for a plain PyTorch function of the same name, its twin, which is the CPU path."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Twin = TypeVar("Twin", bound=Callable[..., Any])


def twin_of(module: str) -> Callable[[Twin], Twin]:
    """Sends a call to the kernel in `module` when its first argument is on a GPU that can run it."""

    def decorate(twin: Twin) -> Twin:
        @wraps(twin)
        def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not runs_kernels(x.device):
                return twin(x, *args, **kwargs)
            with torch.cuda.device_of(x):  # Triton launches on the current GPU, wherever the tensors are
                return getattr(import_module(f"{__name__}.{module}"), twin.__name__)(x, *args, **kwargs)

        return cast(Twin, call)

    return decorate


@cache
def runs_kernels(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if lacking := lacking_for_kernels(device):
        logging.getLogger("podia").warning("Running slower, without GPU kernels. They need %s.", " and ".join(lacking))
    return not lacking


def lacking_for_kernels(device: torch.device) -> list[str]:
    needs = {
        "an Ampere or newer GPU": torch.cuda.get_device_capability(device) >= (8, 0),
        "the triton package": find_spec("triton"),
        "a C compiler": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),
        "Python's C headers": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    return [need for need, met in needs.items() if not met]
