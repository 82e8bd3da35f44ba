"""SD, DGD and PPD (supplement B.1) behind one interface: noise prediction from a text and perhaps a depth map."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import DEISMultistepScheduler, UNet2DConditionModel
from torch import Tensor
from torch.nn.functional import mse_loss

from podia.errors import InputError
from podia.models.devices import fast_dtype, mixed_precision, upload
from podia.models.diffusion.streamlined import is_plain, run_unet, streamline
from podia.models.diffusion.text import embed_texts
from podia.models.pretrained import load_pretrained, read_config


class Schedule:
    """A folder's noise levels, and whether its UNet predicts the noise or v."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self.alpha_bar: Tensor = self.solver().alphas_cumprod  # [T]
        prediction = config.get("prediction_type", "epsilon")
        if prediction not in ("epsilon", "v_prediction"):
            raise InputError(f"The diffusion model predicts {prediction!r}; only epsilon and v_prediction can be used.")
        self.predicts_v = prediction == "v_prediction"

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(read_config(folder / "scheduler", "scheduler_config.json"))

    def solver(self) -> DEISMultistepScheduler:
        """A fresh DEIS solver. Only the noise levels are inherited: a PNDM config would bring its own spacing."""
        names = ("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas")
        levels = {name: self.config[name] for name in names if name in self.config}
        return DEISMultistepScheduler(**levels, timestep_spacing="linspace")

    def draw_timesteps(self, count: int, skew: float) -> Tensor:
        """Uniform if `skew` is 1. Above that, more of them are noisy."""
        return (len(self.alpha_bar) * torch.rand(count) ** (1 / skew)).long().clamp_max(len(self.alpha_bar) - 1)

    def scales(self, t: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """The factors [N, 1, 1, 1] on signal and on noise at timesteps [N], which are on the CPU."""
        alpha_bar = upload(self.alpha_bar[t].view(-1, 1, 1, 1), device)
        return alpha_bar.sqrt(), (1 - alpha_bar).sqrt()

    def add_noise(self, latents: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        signal, sigma = self.scales(t, latents.device)
        return signal * latents + sigma * noise


@dataclass
class Denoiser:
    unet: UNet2DConditionModel
    schedule: Schedule
    embeddings: dict[str, Tensor]  # [L, D] for each text it will be asked about, and for the empty one
    streamlined: bool = False

    @classmethod
    def load(cls, folder: Path, texts: Sequence[str], device: torch.device, for_training: bool = False) -> Self:
        known = list(dict.fromkeys(["", *texts]))
        embeddings = dict(zip(known, embed_texts(folder, known, device).to(fast_dtype(device)), strict=True))
        unet = load_pretrained(UNet2DConditionModel, folder / "unet", device)
        lean = is_plain(unet) and not for_training
        return cls(streamline(unet) if lean else unet, Schedule.load(folder), embeddings, lean)

    @property
    def takes_depth(self) -> bool:
        return bool(self.unet.config.in_channels > self.unet.config.out_channels)

    def _inputs(self, noisy: Tensor, t: Tensor, texts: Sequence[str], depth: Tensor | None) -> tuple[Tensor, ...]:
        if self.takes_depth:
            assert depth is not None
            noisy = torch.cat([noisy, depth], 1)
        return noisy, upload(t, noisy.device), torch.stack([self.embeddings[text] for text in texts])

    def _predict(self, noisy: Tensor, t: Tensor, context: Tensor) -> Tensor:
        """There may be several texts for each latent, one batch of them after another."""
        if self.streamlined:
            return run_unet(self.unet, noisy, t, context).float()
        with mixed_precision(noisy.device):
            output: Tensor = self.unet(noisy.repeat(len(context) // len(noisy), 1, 1, 1), t, context).sample
        return output.float()

    def guided_noise(
        self, noisy: Tensor, t: Tensor, texts: Sequence[str], depth: Tensor | None, scale: float
    ) -> Tensor:
        """Algorithm 1, lines 7 to 11: the noise in latents [N, C, h, w] at one timestep, with guidance."""
        if scale == 1:
            output = self._predict(*self._inputs(noisy, t, texts, depth))
        else:
            free, guided = self._predict(*self._inputs(noisy, t, [""] * len(texts) + list(texts), depth)).chunk(2)
            output = free + scale * (guided - free)
        if not self.schedule.predicts_v:
            return output
        signal, sigma = self.schedule.scales(t, noisy.device)
        return signal * output + sigma * noisy

    def exercise(
        self, latents: Tensor, t: Tensor, texts: Sequence[str], depth: Tensor | None, text_dropout: float
    ) -> tuple[Tensor, ...]:
        """What `loss` takes, from clean latents [N, C, h, w] and timesteps [N]: the answer, then the UNet's inputs."""
        noise = torch.randn_like(latents)
        kept = (torch.rand(len(texts)) >= text_dropout).tolist()
        texts = [text if keep else "" for text, keep in zip(texts, kept, strict=True)]
        signal, sigma = self.schedule.scales(t, latents.device)
        answer = signal * noise - sigma * latents if self.schedule.predicts_v else noise
        return answer, *self._inputs(signal * latents + sigma * noise, t, texts, depth)

    def loss(self, answer: Tensor, *inputs: Tensor) -> Tensor:
        """The objective of B.1."""
        return mse_loss(self._predict(*inputs), answer)
