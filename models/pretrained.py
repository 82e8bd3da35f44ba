"""Strict loading of diffusers and transformers folders: safetensors only, and no tensor missing."""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError, safe_open

from podia.errors import InputError
from podia.models.devices import place

for _library in (diffusers, transformers):
    _library.utils.logging.disable_progress_bar()


def weight_files(folder: Path) -> list[Path]:
    """The files that a model is read from: the half-precision ones, if it has any."""
    return list(folder.glob("*.fp16.safetensors")) or list(folder.glob("*.safetensors"))


def require_weights(folder: Path) -> None:
    if not weight_files(folder):
        raise InputError(f"{folder} has no .safetensors file. Other formats can run code, and are not read.")
    for file in weight_files(folder):
        try:
            safe_open(file, "pt")
        except SafetensorError as error:
            raise InputError(f"{file} is cut off or damaged. Download it again.") from error


def variant(folder: Path) -> str | None:
    return "fp16" if any(".fp16" in file.suffixes for file in weight_files(folder)) else None


def load_pretrained(model_class: Any, folder: Path, device: torch.device) -> Any:
    """The frozen float32 model in `folder`."""
    try:
        model, report = model_class.from_pretrained(
            folder,
            variant=variant(folder),
            use_safetensors=True,
            dtype=torch.float16 if variant(folder) else torch.float32,  # as stored: the device widens it faster
            local_files_only=True,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load the model in {folder}: {str(error).strip().splitlines()[0]}") from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The model in {folder} lacks {len(missing)} tensors, such as {missing[0]}.")
    return place(model, device).eval().requires_grad_(False)


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    try:
        return dict(json.loads((folder / name).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {folder / name}: {error}.") from error
