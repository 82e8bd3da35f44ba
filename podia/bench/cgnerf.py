"""The benchmark's row for CG-NeRF: a step with the diversity loss, on random weights and pictures."""

import torch
from torch.nn.functional import normalize

from podia import presets
from podia.bench.peers import pace
from podia.bench.plain_cgnerf import plain_step
from podia.flows.cgnerf import CgNerfRecipe
from podia.models.cgnerf.discriminator import Critic, CriticConfig
from podia.models.cgnerf.generator import CgNerf, CgNerfConfig
from podia.models.cgnerf.training import CgNerfTrainer, Examples, TrainingConfig
from podia.models.devices import Batch, place

PICTURES = 64


def time_cgnerf(preset: str, device: torch.device, with_peer: bool) -> dict[str, float]:
    table = presets.read_settings("mini" if preset == "mini" else "celeba-hq", folder=presets.CGNERF)
    recipe, on_gpu = presets.validate(CgNerfRecipe, table), device.type == "cuda"
    shape = CgNerfConfig(**dict(recipe.generator))
    pixels = torch.randint(256, [PICTURES, 3, shape.resolution, shape.resolution], dtype=torch.uint8)
    examples = Examples(pixels, {"color": normalize(torch.randn(PICTURES, shape.conditioning.size))}, [], None, None)

    def trainer(plain: bool) -> CgNerfTrainer:
        critic = Critic(CriticConfig(matching_size=shape.conditioning.size + shape.z_dim, **dict(recipe.discriminator)))
        networks = [network.to(device) if plain else place(network, device) for network in (CgNerf(shape), critic)]
        config, batch = TrainingConfig(steps=1, diversity_weight=0.5), Batch(recipe.batch.of("cgnerf", on_gpu))
        return CgNerfTrainer(config, recipe.poses, *networks, examples, batch)  # type: ignore[call-arg,arg-type]

    counts = (3, 10) if on_gpu else (0, 1)  # a CPU needs a minute or two for one
    ours, theirs = trainer(plain=False), trainer(plain=True)
    figures = {"cgnerf_s_per_step": pace(lambda: ours.step(0), device, *counts)}
    return figures | (
        {"cgnerf_s_per_step_plain": pace(lambda: plain_step(theirs), device, *counts)} if with_peer else {}
    )
