"""Writing diffusers folders."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_CLASSES = {
    "unet": ("diffusers", "UNet2DConditionModel"),
    "vae": ("diffusers", "AutoencoderKL"),
    "scheduler": ("diffusers", "DEISMultistepScheduler"),
    "text_encoder": ("transformers", "CLIPTextModel"),
    "tokenizer": ("transformers", "CLIPTokenizer"),
    "depth_estimator": ("transformers", "DPTForDepthEstimation"),
    "feature_extractor": ("transformers", "DPTImageProcessor"),
}


def save_half(model: Any, folder: Path) -> None:
    """Saves a model in half precision, to which it is converted in place."""
    model.half()
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()
    model.save_pretrained(folder)


def copy_parts(source: Path, parts: Iterable[str], folder: Path) -> None:
    """Copies parts of a folder, leaving out weights that `load_pretrained` would not read."""
    for part in parts:
        files = [file for file in (source / part).iterdir() if file.suffix in (".json", ".txt")]
        weights = list((source / part).glob("*.fp16.safetensors")) or list((source / part).glob("*.safetensors"))
        (folder / part).mkdir(parents=True, exist_ok=True)
        for file in files + weights:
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
