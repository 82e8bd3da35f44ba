"""Reference values of the original EG3D on synthetic weights; see data/eg3d/README.md."""

import json
import lzma
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load

from podia.models.cameras import Rig
from podia.models.eg3d.augment import Augmentation
from podia.models.eg3d.discriminator import Discriminator, DiscriminatorConfig
from podia.models.eg3d.generator import Generator, GeneratorConfig, UpsamplerConfig
from podia.models.files import Snapshot
from podia.models.volume import Volume

DATA = Path(__file__).parent / "data" / "eg3d"
SMALL = ["small-ffhq", "small-datid-cat", "small-shapenet", "small-fixed-planes", "small-auto-sparse"]
PUBLISHED = {
    "full-ffhq": (GeneratorConfig(), DiscriminatorConfig()),
    "full-afhq": (
        GeneratorConfig(upsampler=UpsamplerConfig(widths=(128, 64)), rig=Rig(pivot=(0, 0, -0.06))),
        DiscriminatorConfig(),
    ),
    "full-shapenet": (
        GeneratorConfig(
            camera_scale=0,
            render_resolution=64,
            volume=Volume(box=1.6, limits=(0.1, 2.6), coarse_samples=64, fine_samples=64, white_background=True),
            upsampler=UpsamplerConfig(input_resolution=64, output_resolution=128, widths=(128, 64), adds_to_raw=True),
        ),
        DiscriminatorConfig(widths=(512, 512, 512, 512, 512, 256)),
    ),
}
FULL = [pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED]


def read(name):
    if (DATA / name).exists():
        return (DATA / name).read_bytes()
    if (DATA / f"{name}.xz").exists():
        return lzma.decompress((DATA / f"{name}.xz").read_bytes())
    if "PODIA_EG3D_VALUES" not in os.environ:
        pytest.skip(f"set PODIA_EG3D_VALUES to a folder that has {name}")
    return (Path(os.environ["PODIA_EG3D_VALUES"]) / name).read_bytes()


def values(name):
    return load(read(f"{name}.safetensors"))


def document(name):
    return json.loads(read(f"{name}.json"))


def synthetic_weights(recipes):
    tensors = {}
    for name, recipe in recipes.items():
        if not recipe.get("fir"):
            normal = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(recipe["shape"])
            value = np.asarray(recipe["mean"] + recipe["scale"] * normal)
            if "row0_scale" in recipe:
                value[0] = recipe["row0_mean"] + recipe["row0_scale"] * normal[0]
            tensors[name] = torch.from_numpy(value).float()
    return tensors


def networks(name, folder):
    if name in SMALL:
        (folder / "model.pkl").write_bytes(read(f"{name}.pkl"))
        snapshot = Snapshot(folder / "model.pkl")
        return snapshot.generator(), snapshot.discriminator()
    generator, discriminator = Generator(PUBLISHED[name][0]), Discriminator(PUBLISHED[name][1])
    generator.load_state_dict(synthetic_weights(document(name)["G_tensors"]))
    discriminator.load_state_dict(synthetic_weights(document(name)["D_tensors"]))
    return generator.requires_grad_(False), discriminator.requires_grad_(False)


def pattern(seed, batch, size):
    random = np.random.RandomState(seed)
    coarse, fine = random.uniform(-1, 1, (batch, 3, 8, 8)), random.uniform(-1, 1, (batch, 3, size, size))
    mixed = 0.75 * coarse.repeat(size // 8, 2).repeat(size // 8, 3) + 0.25 * fine
    return torch.from_numpy(mixed * (np.arange(batch)[:, None, None, None] + 1) / batch).float()


def augmentation(samples):
    return Augmentation(**{name: torch.tensor([sample[name] for sample in samples]).float() for name in samples[0]})
