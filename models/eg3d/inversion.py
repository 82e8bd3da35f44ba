"""A photo's latent in W+, as DATID-3D finds it, and its camera."""

import math

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from podia.config import Config
from podia.models.eg3d.generator import Generator
from podia.models.encoders import Encoder
from podia.models.training import Parts, scale_rate, warm_then_decay
from podia.models.views import Subject

SAMPLED_STYLES = 600
SEARCHED = torch.cartesian_prod(torch.linspace(-45, 45, 7), torch.linspace(-15, 15, 3))  # yaw and pitch
DEGREES = 10.0  # a unit of the angles, so that they learn at about the styles' pace


class InversionConfig(Config):
    steps: PositiveInt = 300
    learning_rate: PositiveFloat = 0.05
    """In standard deviations of the styles."""
    perceptual_weight: NonNegativeFloat = 0.1
    spread_weight: NonNegativeFloat = 0.01
    """Holds the layers' styles together: the adapted generator was trained only on those that agree."""


class Inverter(nn.Module):
    def __init__(
        self, config: InversionConfig, generator: Generator, perceptual: Encoder, photo: Tensor, camera: Tensor | None
    ) -> None:
        """`photo` is [1, 3, R, R]. Without a `camera` [1, 25], the yaw and pitch are found too."""
        super().__init__()
        self.config, self.generator, self.perceptual = config, generator, perceptual
        self.photo, self.given = photo, camera
        samples = generator.styles(generator.latents(range(SAMPLED_STYLES)))
        self.mean, self.deviation = samples.mean(0, keepdim=True), samples.std(0, keepdim=True)
        self.shared, self.own = (nn.Parameter(torch.zeros_like(x)) for x in (self.mean[:, :1], self.mean))
        self.turn = nn.Parameter(torch.zeros(2) if camera is not None else self._search() / DEGREES)
        self.adam = torch.optim.Adam([self.shared, self.own, self.turn], config.learning_rate)

    @property
    def parts(self) -> Parts:
        return {"inverter": self, "adam": self.adam}

    @property
    def ws(self) -> Tensor:
        return self.mean + self.deviation * (self.shared + self.own)

    @property
    def camera(self) -> Tensor:
        return self.generator.config.rig.cameras(*(DEGREES * self.turn)) if self.given is None else self.given

    def step(self, index: int) -> dict[str, Tensor]:
        loss = self._mismatch(self.generator(self.ws, self.camera).image)
        self.adam.zero_grad()
        (loss + self.config.spread_weight * self.own.square().mean()).backward()
        if index < self.config.steps // 3:  # a free style for each layer could paint over a wrong pose
            self.own.grad = None
        scale_rate(self.adam, warm_then_decay(self.config.steps)(index))
        self.adam.step()
        return {"loss": loss}

    @torch.no_grad()
    def psnr(self) -> float:
        return 10 * math.log10(4 / mse_loss(self.generator(self.ws, self.camera).image.clamp(-1, 1), self.photo))

    def _mismatch(self, image: Tensor) -> Tensor:
        return (
            mse_loss(image, self.photo) + self.config.perceptual_weight * self.perceptual.distance(image, self.photo)[0]
        )

    def _search(self) -> Tensor:
        """The pose at which the average identity looks most like the photo."""
        average, cameras = Subject(self.generator, self.mean), self.generator.config.rig.cameras(*SEARCHED.T)
        return SEARCHED[torch.stack([self._mismatch(average.view(x).image) for x in cameras.split(1)]).argmin().cpu()]
