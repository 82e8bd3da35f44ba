"""The VAE, E^V and D^V of the supplement's B.1."""

from pathlib import Path

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from podia.models.devices import mixed_precision
from podia.models.pretrained import load_pretrained


class Autoencoder:
    PARTS = ("vae",)

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.vae = load_pretrained(AutoencoderKL, folder / "vae", device)
        self.scale: float = self.vae.config.scaling_factor
        self.device = device

    @torch.no_grad()
    def encode(self, images: Tensor, streams: list[torch.Generator] | None = None) -> Tensor:
        """Latents [N, C, h, w] of images [N, 3, H, W]: the posterior's mode, or a sample given one stream a row."""
        with mixed_precision(self.device):
            posterior = self.vae.encode(images.to(self.device)).latent_dist
        latents: Tensor = posterior.mean.float()
        if streams:
            latents = latents + posterior.std * row_noise(latents, streams)
        return latents * self.scale

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        with mixed_precision(self.device):
            images: Tensor = self.vae.decode(latents / self.scale).sample
        return images.float()


def row_noise(like: Tensor, streams: list[torch.Generator]) -> Tensor:
    """Standard normal noise, each row from its own stream."""
    return torch.stack([torch.randn(like.shape[1:], generator=stream) for stream in streams]).to(like.device)
