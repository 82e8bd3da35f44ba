"""The published models' architectures and file layouts, with random weights."""

import json
import pickle
import sys
import types
from collections import OrderedDict
from unittest import mock

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel

from podia.bench.weights import TEXT_ENCODER, UNET, VAE, random_generator, random_midas
from podia.models.eg3d.discriminator import Discriminator, DiscriminatorConfig

SCHEDULER = {
    "_class_name": "PNDMScheduler",
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "clip_sample": False,
    "num_train_timesteps": 1000,
    "prediction_type": "epsilon",
    "set_alpha_to_one": False,
    "skip_prk_steps": True,
    "steps_offset": 1,
    "trained_betas": None,
}
OLD_VAE_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
PREPROCESSOR = {
    "do_normalize": True,
    "do_rescale": True,
    "do_resize": True,
    "ensure_multiple_of": 1,
    "feature_extractor_type": "DPTFeatureExtractor",
    "image_mean": [0.5, 0.5, 0.5],
    "image_processor_type": "DPTImageProcessor",
    "image_std": [0.5, 0.5, 0.5],
    "keep_aspect_ratio": False,
    "resample": 2,
    "rescale_factor": 1 / 255,
    "size": {"height": 384, "width": 384},
}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_model(folder, config, model, stem, prefix=""):
    write_json(folder / "config.json", config)
    tensors = {
        prefix + name.removeprefix(prefix): value.half().contiguous() for name, value in model.state_dict().items()
    }
    for new, old in OLD_VAE_NAMES.items() if isinstance(model, AutoencoderKL) else ():
        tensors = {name.replace(new, old): value for name, value in tensors.items()}
    save_file(tensors, folder / f"{stem}.fp16.safetensors", {"format": "pt"})
    for decoy in (f"{stem}.safetensors", f"{stem}.bin"):  # the repositories hold these too, and they are not needed
        (folder / decoy).write_bytes(b"not to be downloaded")


def write_tokenizer(folder, words):
    """CLIP's ids for bytes and for the special tokens. Only `words` are merged."""
    alphabet = sorted(ByteLevel.alphabet())
    merges = list(dict.fromkeys((word[-n - 1], word[-n:] + "</w>") for word in words for n in range(1, len(word))))
    tokens = [*alphabet, *(f"{symbol}</w>" for symbol in alphabet), *map("".join, merges)]
    tokens += [*(f"<unused{n}>" for n in range(49406 - len(tokens))), "<|startoftext|>", "<|endoftext|>"]
    flags = {"lstrip": False, "normalized": True, "rstrip": False, "single_word": False}
    special = {"bos_token": tokens[-2], "eos_token": tokens[-1], "unk_token": tokens[-1]}
    special = {name: {"content": token} | flags for name, token in special.items()}
    write_json(folder / "vocab.json", {token: index for index, token in enumerate(tokens)})
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, merges)]) + "\n")
    # The two files disagree about padding, and the map is the one that counts.
    write_json(folder / "special_tokens_map.json", special | {"pad_token": "!"})
    config = {name: token | {"__type": "AddedToken"} for name, token in special.items()}
    write_json(
        folder / "tokenizer_config.json",
        config | {"pad_token": tokens[-1], "model_max_length": 77, "tokenizer_class": "CLIPTokenizer"},
    )


def write_diffusion(folder, takes_depth, words):
    unet = UNET | ({"in_channels": 5, "sample_size": 32} if takes_depth else {"in_channels": 4, "sample_size": 64})
    write_model(folder / "unet", unet, UNet2DConditionModel(**unet), "diffusion_pytorch_model")
    write_model(folder / "vae", VAE, AutoencoderKL(**VAE), "diffusion_pytorch_model")
    text = CLIPTextConfig(**TEXT_ENCODER)
    write_model(folder / "text_encoder", text.to_dict(), CLIPTextModel(text), "model", prefix="text_model.")
    write_tokenizer(folder / "tokenizer", words)
    write_json(folder / "scheduler" / "scheduler_config.json", SCHEDULER)
    if takes_depth:
        midas = random_midas()
        write_model(folder / "depth_estimator", midas.config.to_dict(), midas, "model")
        write_json(folder / "feature_extractor" / "preprocessor_config.json", PREPROCESSOR)


def _reconstruct_persistent_obj(meta):
    raise AssertionError("podia must not call what a pickle names")


class Persistent:
    """Pickles as one of NVIDIA's modules."""

    def __init__(self, module, **attributes):
        children = OrderedDict((name, Persistent(child)) for name, child in module._modules.items())
        self.state = {
            "_parameters": OrderedDict(module._parameters),
            "_buffers": OrderedDict(module._buffers),
            "_modules": children,
        }
        self.state |= {
            "conv_clamp": getattr(module, "clamp", None),
            "bias_gain": getattr(module, "rate", 1),
        } | attributes

    def __getitem__(self, name):
        return self.state["_modules"][name]

    def add(self, name, **attributes):
        self.state["_modules"][name] = Persistent(torch.nn.Module(), **attributes)

    def __reduce__(self):
        meta = {
            "type": "class",
            "version": 6,
            "module_src": "raise SystemExit",
            "class_name": "Module",
            "state": self.state,
        }
        return _reconstruct_persistent_obj, (meta,)


def write_snapshot(path, config):
    network = random_generator(config)
    options = {
        "ray_start": 2.25,
        "ray_end": 3.3,
        "box_warp": 1,
        "depth_resolution": 48,
        "depth_resolution_importance": 48,
        "disparity_space_sampling": False,
        "clamp_mode": "softplus",
        "c_gen_conditioning_zero": False,
        "c_scale": 1.0,
        "superresolution_noise_mode": "none",
        "avg_camera_pivot": list(config.rig.pivot),
    }
    generator = Persistent(network, rendering_kwargs=options, neural_rendering_resolution=128, img_resolution=512)
    generator.add("renderer", plane_axes=torch.eye(3)[torch.tensor([[0, 1, 2], [0, 2, 1], [2, 0, 1]])])
    generator["superresolution"].state |= {"input_resolution": 128, "sr_antialias": True}
    discriminator = Persistent(Discriminator(DiscriminatorConfig()))
    discriminator["b4"].add("mbstd", group_size=4)
    discriminator["b4"]["conv"].state["conv_clamp"] = 256

    persistence = types.SimpleNamespace(_reconstruct_persistent_obj=_reconstruct_persistent_obj)
    _reconstruct_persistent_obj.__module__ = "torch_utils.persistence"
    path.parent.mkdir(parents=True, exist_ok=True)
    with mock.patch.dict(sys.modules, {"torch_utils": persistence, "torch_utils.persistence": persistence}):
        path.write_bytes(
            pickle.dumps({"G": generator, "D": discriminator, "G_ema": generator, "augment_pipe": None}, 4)
        )
