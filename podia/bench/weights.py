"""The published architectures with random weights, which take as long to run as the real ones."""

import shutil
from pathlib import Path

import timm
import torch
from diffusers import AutoencoderKL, DEISMultistepScheduler, UNet2DConditionModel
from timm.models._hub import save_for_hf
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    BitImageProcessor,
    CLIPConfig,
    CLIPImageProcessor,
    CLIPModel,
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTokenizer,
    Dinov2Config,
    Dinov2Model,
    DPTConfig,
    DPTForDepthEstimation,
    DPTImageProcessor,
)

from podia.models.diffusion.folders import write_index
from podia.models.eg3d.discriminator import Discriminator, DiscriminatorConfig
from podia.models.eg3d.generator import Generator, GeneratorConfig
from podia.models.files import save_network
from podia.models.seeding import seeded
from podia.models.volume import SURFACE_DENSITY

NOISE_LEVELS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
UNET = {
    "block_out_channels": [320, 640, 1280, 1280],
    "attention_head_dim": [5, 10, 20, 20],
    "cross_attention_dim": 1024,
    "use_linear_projection": True,
    "out_channels": 4,
}
VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
    "sample_size": 512,
}
TEXT_ENCODER = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 23,
    "num_attention_heads": 16,
    "hidden_act": "gelu",
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
MIDAS = {
    "is_hybrid": True,
    "neck_hidden_sizes": [256, 512, 768, 768],
    "reassemble_factors": [1, 1, 1, 0.5],
    "backbone_out_indices": [2, 5, 8, 11],
}


def write_models(folder: Path, device: torch.device) -> dict[str, str]:
    """Returns the location of each of a recipe's models."""
    general, depth_guided, eg3d = folder / "general", folder / "depth_guided", folder / "eg3d"
    with seeded("bench"), device:
        save_network(random_generator(GeneratorConfig()), eg3d)
        save_network(Discriminator(DiscriminatorConfig()), eg3d)
        parts = {
            general / "unet": UNet2DConditionModel(**UNET, in_channels=4, sample_size=64).half(),
            general / "vae": AutoencoderKL(**VAE).half(),
            general / "text_encoder": CLIPTextModel(CLIPTextConfig(**TEXT_ENCODER)).half(),
            depth_guided / "unet": UNet2DConditionModel(**UNET, in_channels=5, sample_size=32).half(),
            depth_guided / "depth_estimator": random_midas().half(),
        }
    for path, model in parts.items():
        model.save_pretrained(path, variant="fp16")
    _tokenizer().save_pretrained(general / "tokenizer")
    DEISMultistepScheduler(**NOISE_LEVELS, steps_offset=1).save_pretrained(general / "scheduler")
    DPTImageProcessor(size={"height": 384, "width": 384}).save_pretrained(depth_guided / "feature_extractor")
    for part in ("text_encoder", "tokenizer", "scheduler"):
        shutil.copytree(general / part, depth_guided / part)
    write_index(general)
    locations = {"source": eg3d, "other": eg3d, "general": general, "depth_guided": depth_guided}
    with seeded("bench"):
        save_for_hf(timm.create_model("vgg16.tv_in1k"), str(folder / "perceptual"), safe_serialization=True)
    locations["perceptual"] = folder / "perceptual"
    return {role: str(path) for role, path in locations.items()} | write_encoders(folder)


def write_encoders(folder: Path) -> dict[str, str]:
    """Those that evaluation reads."""
    clip, features, pose = folder / "clip", folder / "features", folder / "pose"
    with seeded("bench"):
        CLIPModel(CLIPConfig(text_config={"eos_token_id": _tokenizer().eos_token_id})).save_pretrained(clip)
        save_for_hf(timm.create_model("resnet50.a1_in1k"), str(features), safe_serialization=True)
        Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)).save_pretrained(pose)
    _tokenizer().save_pretrained(clip)
    CLIPImageProcessor().save_pretrained(clip)
    BitImageProcessor().save_pretrained(pose)
    return {"clip": str(clip), "features": str(features), "pose": str(pose)}


@torch.no_grad()
def random_generator(config: GeneratorConfig) -> Generator:
    """Its density is smooth, and solid in about half of the box, so that meshes have the size of real ones."""
    generator = Generator(config).requires_grad_(False)
    for level in range(len(config.widths)):
        generator.get_parameter(f"backbone.synthesis.b{4 << level}.torgb.weight").mul_(0.4**level)
    density = generator.decoder.layers[1]
    density.weight[0] *= 100
    field = generator.field(generator.styles(generator.latents([0]), truncation=0.7))
    density.bias[0] = SURFACE_DENSITY - field.density(0.7 * (torch.rand(1, 4096, 3) - 0.5)).median()
    return generator


def random_midas() -> DPTForDepthEstimation:
    midas = DPTForDepthEstimation(DPTConfig(**MIDAS))
    torch.nn.init.ones_(midas.head.head[-2].bias)  # or the final ReLU gives zeros
    return midas


def _tokenizer() -> CLIPTokenizer:
    """One token a letter. Texts are padded to the same length anyway."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[], model_max_length=77)
