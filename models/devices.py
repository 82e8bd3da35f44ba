"""Where models run, and in what precision."""

from typing import TypeVar

import torch
from torch import nn

from podia.errors import InputError

M = TypeVar("M", bound=nn.Module)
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


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 on GPUs that have it, and float32 elsewhere. Its range is float32's, so nothing overflows."""
    enabled = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


def place(module: M, device: torch.device) -> M:
    """Moves a module, with its convolutions channels-last."""
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
