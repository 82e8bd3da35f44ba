"""The VAE, E^V and D^V of the supplement's B.1."""

from pathlib import Path
from typing import Self

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from podia.models.devices import mixed_precision, upload
from podia.models.diffusion.streamlined import is_plain, streamline
from podia.models.images import resize
from podia.models.pretrained import load_pretrained, read_config


class Autoencoder:
    def __init__(self, folder: Path, device: torch.device, resolution: int | None = None, lean: bool = True) -> None:
        """Images are resized to `resolution` before encoding, if it is given. A lean one has no gradients."""
        vae = load_pretrained(AutoencoderKL, folder / "vae", device)
        self.vae = streamline(vae) if lean and is_plain(vae) else vae
        self.scale: float = self.vae.config.scaling_factor
        self.device, self.resolution = device, resolution

    @classmethod
    def for_unet(cls, folder: Path, device: torch.device, lean: bool = True) -> Self:
        """Works at the size that the folder's UNet states. Not for SD 2's depth model, which states a wrong one."""
        unet, vae = (read_config(folder / part) for part in ("unet", "vae"))
        return cls(folder, device, unet["sample_size"] << (len(vae["block_out_channels"]) - 1), lean)

    def encode(self, images: Tensor, streams: list[torch.Generator] | None = None) -> Tensor:
        """Latents [N, C, h, w] of images [N, 3, H, W]: the posterior's mode, or a sample given one stream a row."""
        images = resize(upload(images, self.device), self.resolution or images.shape[-1])
        with mixed_precision(self.device):
            posterior = self.vae.encode(images).latent_dist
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
    return upload(torch.stack([torch.randn(like.shape[1:], generator=stream) for stream in streams]), like.device)
