"""The terms of Algorithm 3: the ADA loss (S1) and density regularisation (S2)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from podia.models.eg3d.augment import Augmentation
from podia.models.eg3d.generator import TriPlaneField
from podia.models.images import resize

DENSITY_POINTS = 1000
DENSITY_NUDGE = 0.004


@dataclass
class Distortion:
    """What images go through before the discriminator sees them. Both methods return an image and its raw version."""

    blur_sigma: float = 0.0
    augmentation: Augmentation | None = None

    def of_fake(self, image: Tensor, raw: Tensor) -> tuple[Tensor, Tensor]:
        image = blur(image, self.blur_sigma)
        if self.augmentation is None:
            return image, raw
        image, enlarged = self.augmentation(torch.cat([image, resize(raw, image.shape[-1])], 1)).chunk(2, 1)
        return image, resize(enlarged, raw.shape[-1])

    def of_real(self, image: Tensor, raw_resolution: int) -> tuple[Tensor, Tensor]:
        """As in EG3D, only a real image has its raw version blurred too."""
        return self.of_fake(image, blur(resize(image, raw_resolution), self.blur_sigma))


def blur(images: Tensor, sigma: float) -> Tensor:
    """EG3D's base-2 Gaussian, cut at three sigma, with zeros beyond the edge."""
    if not (radius := int(3 * sigma)):
        return images
    pixels = torch.arange(images.shape[-1], device=images.device)
    offsets = pixels[:, None] - pixels
    total = sum(2 ** -((k / sigma) ** 2) for k in range(-radius, radius + 1))
    band = (-(offsets / sigma).square()).exp2() * (offsets.abs() <= radius) / total
    with torch.autocast(images.device.type, enabled=False):
        return band @ images @ band


def looks_real(logits: Tensor) -> Tensor:
    return softplus(-logits).mean()


def looks_fake(logits: Tensor) -> Tensor:
    return softplus(logits).mean()


def r1_penalty(logits: Tensor, inputs: tuple[Tensor, Tensor]) -> Tensor:
    """The squared gradient [N] of real logits with respect to the distorted image and its raw version."""
    image, raw = torch.autograd.grad(logits.sum(), inputs, create_graph=True)
    return image.square().sum((1, 2, 3)) + raw.square().sum((1, 2, 3))


def density_roughness(field: TriPlaneField, points: Tensor, nudges: Tensor) -> Tensor:
    """Equation S2, at points [N, M, 3] moved by standard normal `nudges`."""
    here, nearby = field.density(torch.cat([points, points + DENSITY_NUDGE * nudges], 1)).chunk(2, 1)
    return (here - nearby).abs().mean()
