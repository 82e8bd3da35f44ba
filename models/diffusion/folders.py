"""Checking and writing diffusers folders."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from podia.errors import InputError
from podia.models.pretrained import read_config, require_weights, weight_files

# The subfolders that podia reads, and whether each holds weights. PPD learns in the general model's latent space,
# so the two agree at the handover whatever VAE the depth-guided folder has.
DENOISER_PARTS = {"unet": True, "text_encoder": True, "scheduler": False, "tokenizer": False}
GENERAL_PARTS = DENOISER_PARTS | {"vae": True}
DEPTH_GUIDED_PARTS = DENOISER_PARTS | {"depth_estimator": True, "feature_extractor": False}

_CLASSES = {
    "unet": ("diffusers", "UNet2DConditionModel"),
    "vae": ("diffusers", "AutoencoderKL"),
    "scheduler": ("diffusers", "DEISMultistepScheduler"),
    "text_encoder": ("transformers", "CLIPTextModel"),
    "tokenizer": ("transformers", "CLIPTokenizer"),
    "depth_estimator": ("transformers", "DPTForDepthEstimation"),
    "feature_extractor": ("transformers", "DPTImageProcessor"),
}


def require_complete(folder: Path, takes_depth: bool) -> None:
    """Checks what can be checked without loading the weights."""
    for part, has_weights in (DEPTH_GUIDED_PARTS if takes_depth else GENERAL_PARTS).items():
        if not any((folder / part).glob("*.json")):
            raise InputError(f"{folder} has no {part}/, so it is not a whole diffusers folder.")
        if has_weights:
            require_weights(folder / part)
    unet = read_config(folder / "unet")
    if unet["in_channels"] != unet["out_channels"] + takes_depth:
        raise InputError(
            f"The UNet in {folder} is not a {'depth-guided' if takes_depth else 'plain text-to-image'} one."
        )


def save_half(model: Any, folder: Path) -> None:
    """Saves a model in half precision. It is converted, and moved to the CPU, in place."""
    model.cpu().half()
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()
    model.save_pretrained(folder)


def copy_parts(source: Path, parts: Iterable[str], folder: Path) -> None:
    """Copies parts of a folder, leaving out weights that `load_pretrained` would not read."""
    for part in parts:
        files = [file for file in (source / part).iterdir() if file.suffix in (".json", ".txt")]
        (folder / part).mkdir(parents=True, exist_ok=True)
        for file in files + weight_files(source / part):
            shutil.copyfile(file, folder / part / file.name.replace(".fp16", ""))


def write_index(folder: Path) -> None:
    """Writes the model_index.json with which diffusers opens the folder as a pipeline."""
    index: dict[str, object] = {part: classes for part, classes in _CLASSES.items() if (folder / part).is_dir()}
    if "depth_estimator" in index:
        index["_class_name"] = "StableDiffusionDepth2ImgPipeline"
    else:
        index |= {"_class_name": "StableDiffusionImg2ImgPipeline", "requires_safety_checker": False}
        index |= dict.fromkeys(["safety_checker", "feature_extractor"], (None, None))
    (folder / "model_index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
