"""The same work in diffusers, as its documentation has it: stock, and tuned with torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers import StableDiffusionImg2ImgPipeline, UNet2DConditionModel
from torch.nn.functional import mse_loss

from podia.bench.timing import Stopwatch
from podia.flows.plan import Plan
from podia.models.devices import mixed_precision
from podia.models.diffusion.denoiser import Schedule
from podia.models.pretrained import load_pretrained, read_config, variant

COMPILED_BATCH = 16


def translation(plan: Plan, compiled: bool) -> float:
    """Seconds an image: one at a time, or in batches with a compiled, channels-last UNet."""
    folder, device, sampling = plan.models.general.path, torch.device(plan.run.device), plan.recipe.synthesize.sampling
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    pipeline = StableDiffusionImg2ImgPipeline.from_pretrained(folder, variant=variant(folder / "unet"), dtype=dtype)
    pipeline.to(device).set_progress_bar_config(disable=True)
    pipeline.scheduler, batch = (schedule := Schedule.load(folder)).solver(), COMPILED_BATCH if compiled else 1
    if compiled:
        pipeline.unet.to(memory_format=torch.channels_last).compile()
    size = pipeline.unet.config.sample_size * pipeline.vae_scale_factor
    options = {
        "image": torch.rand(batch, 3, size, size, device=device),
        "strength": min(1, (len(sampling.timesteps(schedule)) + 0.5) / sampling.steps),
        "num_inference_steps": sampling.steps,
        "guidance_scale": sampling.guidance,
    }
    return pace(lambda: pipeline(plan.texts[:1] * batch, **options), device, warm=1, timed=2) / batch


def ppd_training(plan: Plan, compiled: bool) -> float:
    """Images a second, from latents and embeddings made beforehand. Compiled, it has CUDA graphs and a fused Adam."""
    folder, device, batch = plan.models.depth_guided.path, torch.device(plan.run.device), plan.recipe.ppd.batch
    unet: Any = load_pretrained(UNet2DConditionModel, folder / "unet", device).train().requires_grad_()
    if compiled:
        unet.compile(mode="reduce-overhead")
    else:
        unet.to(memory_format=torch.contiguous_format)
    adam = torch.optim.Adam(unet.parameters(), plan.recipe.ppd.learning_rate, fused=compiled or None)
    size, length = read_config(plan.models.general.path / "unet")["sample_size"], _text_length(plan)
    noisy = torch.randn(batch, unet.config.in_channels, size, size, device=device)
    text = torch.randn(batch, length, unet.config.cross_attention_dim, device=device)

    def step() -> None:
        with mixed_precision(device):
            predicted = unet(noisy, torch.randint(1000, [batch], device=device), text).sample
        mse_loss(predicted.float(), torch.randn_like(predicted).float()).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        adam.step()
        adam.zero_grad()

    return batch / pace(step, device, warm=5, timed=20)


def _text_length(plan: Plan) -> int:
    return int(read_config(plan.models.depth_guided.path / "text_encoder")["max_position_embeddings"])


def pace(work: Callable[[], object], device: torch.device, warm: int, timed: int) -> float:
    watch = Stopwatch()
    for _ in range(warm):
        work()
    with watch.time("peer", timed, device):
        for _ in range(timed):
            work()
    return watch["peer"]
