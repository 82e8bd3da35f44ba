"""Adversarial fine-tuning: Algorithm 3, with EG3D's lazy regularisers, pose swapping, blur and moving average."""

import copy
import math
from collections.abc import Callable
from functools import cache
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from podia.config import Config, Probability
from podia.errors import InputError
from podia.models.cameras import mirror
from podia.models.devices import Batch, download, tensor_cores, upload
from podia.models.eg3d.augment import Augmentation
from podia.models.eg3d.discriminator import Discriminator, DiscriminatorConfig, MicroBatch
from podia.models.eg3d.generator import Generator
from podia.models.eg3d.losses import DENSITY_POINTS, Distortion, density_roughness, looks_fake, looks_real, r1_penalty
from podia.models.eg3d.updates import Accumulator, freeze_styles, update_ema
from podia.models.images import from_bytes
from podia.models.seeding import shuffled_rows
from podia.models.team import ALONE, Team
from podia.models.training import WARM_UP, Parts, scale_rate, warm_then_decay

ADA_INTERVAL = 4
STYLE_AVERAGE_RATE = 0.002

Beta = Annotated[float, Field(ge=0, lt=1)]


class FinetuneConfig(Config):
    kimg: PositiveFloat = 50.0
    """Thousands of real images to show the discriminator."""
    batch: PositiveInt = 20
    learning_rate: PositiveFloat = 0.002
    discriminator_pace: PositiveFloat = 1.0
    """The discriminator's learning rate over the generator's."""
    decay: bool = False
    """Warm the rate up and bring it down to zero, rather than holding it."""
    warm_up: Annotated[float, Field(gt=0, le=0.4, exclude_if=lambda share: share == WARM_UP)] = WARM_UP
    """With `decay`, the part of the run over which the rate rises. Keys hold it only when it is changed."""
    betas: tuple[Beta, Beta] = (0.0, 0.99)
    r1_gamma: NonNegativeFloat = 5.0
    r1_interval: PositiveInt = 16
    density_weight: NonNegativeFloat = 0.25
    density_interval: PositiveInt = 4
    swap_probability: Probability = 0.8
    """How often the mapping network is given another sample's camera."""
    blur_sigma: NonNegativeFloat = 10.0
    blur_share: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The part of the run over which the blur fades out."""
    augment: bool = True
    ada_target: Probability = 0.6
    ada_kimg: PositiveFloat = 100.0
    """How long the augmentation probability takes to move by 1."""
    ema_kimg: PositiveFloat = 6.25
    """The half-life of the average of weights that is the result."""
    mirror: bool = False
    """Also train on mirror images, with their cameras mirrored."""
    freeze_styles: bool = False
    """Leave the mapping network and each layer's affine alone, which keeps the source's variety in a short run."""
    fresh_discriminator: bool = False
    seed: int = 0

    @property
    def steps(self) -> int:
        return math.ceil(self.kimg * 1000 / self.batch)

    def require_whole_groups(self, discriminator: DiscriminatorConfig) -> None:
        if self.batch > (group := discriminator.group_size) and self.batch % group:
            raise InputError(f"finetune.batch is {self.batch}, but the discriminator needs a multiple of {group}.")


class AdaptiveProbability(nn.Module):
    """ADA's p, which rises while the discriminator is too sure of the real images."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.p, self.signs = nn.Buffer(torch.zeros([], device=device)), nn.Buffer(torch.zeros([], device=device))

    def observe(self, real_logits: Tensor) -> None:
        self.signs.add_(real_logits.sign().sum())

    def adjust(self, images: int, config: FinetuneConfig) -> None:
        direction = (self.signs / images - config.ada_target).sign()
        self.p.add_(direction * images / (1000 * config.ada_kimg)).clamp_(min=0)
        self.signs.zero_()


class Finetuner:
    """Adapts `generator` and `discriminator` in place. The result is `average`."""

    def __init__(
        self,
        config: FinetuneConfig,
        generator: Generator,
        discriminator: Discriminator,
        pixels: Tensor,  # [N, 3, R, R] bytes
        cameras: Tensor,  # [N, 25]
        micro_batch: int,
        team: Team = ALONE,
    ) -> None:
        config.require_whole_groups(discriminator.config)
        self.config, self.pixels, self.cameras, self.device = config, pixels, cameras, generator.device
        self.average = copy.deepcopy(generator).requires_grad_(False)
        self.generator, self.discriminator = generator.requires_grad_(), discriminator.requires_grad_()
        if config.freeze_styles:
            freeze_styles(generator)
        self.generator_adam = self._adam(generator, 1, config.density_interval if config.density_weight else 1)
        self.discriminator_adam = self._adam(
            discriminator, config.discriminator_pace, config.r1_interval if config.r1_gamma else 1
        )
        self.team = team
        self.ada = AdaptiveProbability(self.device)
        self.micro_batch = Batch(min(micro_batch, config.batch), least=discriminator.config.group_size)
        self.accumulator = Accumulator(config.batch, self.micro_batch, team, self.device)

    @property
    def parts(self) -> Parts:
        names = ("generator", "discriminator", "average", "generator_adam", "discriminator_adam", "ada")
        return {name: getattr(self, name) for name in names}

    @tensor_cores()
    def step(self, index: int) -> dict[str, Tensor]:
        config, self.read_p = self.config, download(self.ada.p)
        sigma = config.blur_sigma * max(0.0, 1 - index / (config.blur_share * config.steps))
        real = self._with_mirrors(shuffled_rows(config.seed, index, config.batch, len(self.pixels)))
        if config.decay:
            for adam in (self.generator_adam, self.discriminator_adam):
                scale_rate(adam, warm_then_decay(config.steps, config.warm_up)(index))
        losses = {}
        losses["generator"], fake = self._generator_step(sigma)
        if config.density_weight and index % config.density_interval == 0:
            losses["density"] = self._density_step()
        losses["discriminator"] = self._discriminator_step(fake, real, sigma)
        if config.r1_gamma and index % config.r1_interval == 0:
            losses["r1"] = self._r1_step(real, sigma)
        if config.augment and (index + 1) % ADA_INTERVAL == 0:
            self.ada.adjust(ADA_INTERVAL * config.batch, config)
        self._update_average()
        return losses | {"augment_p": self.ada.p.clone()}

    def _generator_step(self, sigma: float) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        """Also returns its images, raw images and cameras: Algorithm 3 uses one latent for both updates."""
        z, cameras, condition = self._draw_inputs(coins=self.config.batch)
        noise, distortion = self.generator.draw_noise(len(z)), self._draw_distortion(sigma)
        shapes = (self.pixels.shape[-1], self.generator.config.render_resolution)
        images, raws = (torch.empty(len(z), 3, size, size, device=self.device) for size in shapes)

        def loss(part: MicroBatch) -> Tensor:
            fake = self.generator(self.generator.styles(part(z), part(condition)), part(cameras), noise.of(part))
            part.fill(images, fake.image)
            part.fill(raws, fake.raw)
            return looks_real(self.discriminator(*distortion(part).of_fake(fake.image, fake.raw), part(cameras)))

        self.discriminator.requires_grad_(False)
        total = self.accumulator.descend([self.generator_adam], loss)
        self.discriminator.requires_grad_()
        with torch.no_grad():
            mean_style = self.generator.styles(z, condition)[:, 0].mean(0)
            self.generator.backbone.mapping.w_avg.lerp_(mean_style, STYLE_AVERAGE_RATE)
        return total, (images, raws, cameras)

    def _density_step(self) -> Tensor:
        z, _, condition = self._draw_inputs(coins=1)
        noise = self.generator.draw_noise(len(z))
        points = 2 * torch.rand(len(z), DENSITY_POINTS, 3, device=self.device) - 1
        nudges = torch.randn_like(points)

        def loss(part: MicroBatch) -> Tensor:
            field = self.generator.field(self.generator.styles(part(z), part(condition)), noise.of(part))
            return self.config.density_weight * density_roughness(field, part(points), part(nudges))

        return self.accumulator.descend([self.generator_adam], loss, self.config.density_interval)

    def _discriminator_step(
        self, fake: tuple[Tensor, Tensor, Tensor], real: tuple[Tensor, Tensor], sigma: float
    ) -> Tensor:
        (images, raws, cameras), (real_images, real_cameras) = fake, real
        of_fake, of_real = self._draw_distortion(sigma), self._draw_distortion(sigma)
        verdicts = images.new_zeros(len(images))

        def loss(part: MicroBatch) -> Tensor:
            fake_logits = self.discriminator(*of_fake(part).of_fake(part(images), part(raws)), part(cameras))
            real_logits = self.discriminator(
                *of_real(part).of_real(part(real_images), raws.shape[-1]), part(real_cameras)
            )
            part.fill(verdicts, real_logits)
            return looks_fake(fake_logits) + looks_real(real_logits)

        total = self.accumulator.descend([self.discriminator_adam], loss)
        self.team.add_up([verdicts])
        self.ada.observe(verdicts)
        return total

    def _r1_step(self, real: tuple[Tensor, Tensor], sigma: float) -> Tensor:
        (images, cameras), distortion = real, self._draw_distortion(sigma)

        def loss(part: MicroBatch) -> Tensor:
            image, raw = distortion(part).of_real(part(images), self.generator.config.render_resolution)
            inputs = (image.detach().requires_grad_(), raw.detach().requires_grad_())
            return self.config.r1_gamma / 2 * r1_penalty(self.discriminator(*inputs, part(cameras)), inputs).mean()

        return self.accumulator.descend([self.discriminator_adam], loss, self.config.r1_interval)

    def _adam(self, network: nn.Module, pace: float, interval: int) -> torch.optim.Adam:
        """A lazy regulariser takes extra steps, which the rate and the betas make up for."""
        ratio = interval / (interval + 1) if interval > 1 else 1.0
        first, second = (beta**ratio for beta in self.config.betas)
        return torch.optim.Adam(
            network.parameters(), self.config.learning_rate * pace * ratio, (first, second), fused=True
        )

    def _with_mirrors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Images and cameras of these rows, half of them mirrored if that is on."""
        (flipped, cameras), pixels = self._draw_mirrors(rows), upload(self.pixels[rows], self.device)
        return from_bytes(torch.where(flipped[:, None, None, None], pixels.flip(3), pixels)), cameras

    def _draw_mirrors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        flipped = torch.rand(len(rows)) < (0.5 if self.config.mirror else 0.0)
        cameras = torch.where(flipped[:, None], mirror(self.cameras[rows]), self.cameras[rows])
        return upload(flipped, self.device), upload(cameras, self.device)

    def _draw_inputs(self, coins: int) -> tuple[Tensor, Tensor, Tensor]:
        """Latents, cameras to render from, and cameras for the mapping network, swapped on one coin or one a sample."""
        _, cameras = self._draw_mirrors(torch.randint(len(self.cameras), [self.config.batch]))
        swapped = torch.rand(coins, 1, device=self.device) < self.config.swap_probability
        z = torch.randn(len(cameras), self.generator.config.z_dim, device=self.device)
        return z, cameras, torch.where(swapped, cameras.roll(1, 0), cameras)

    def _draw_distortion(self, sigma: float) -> Callable[[MicroBatch], Distortion]:
        """Drawn on first use, by when a GPU has work queued and the last step's p has arrived."""
        if not self.config.augment:
            return lambda part: Distortion(sigma)
        drawn = cache(lambda: Augmentation.draw(self.config.batch, self.pixels.shape[-1], float(self.read_p())))
        return lambda part: Distortion(sigma, drawn().of(part))

    @torch.no_grad()
    def _update_average(self) -> None:
        update_ema(self.average, self.generator, self.config.batch, self.config.ema_kimg)
        self.average.backbone.mapping.w_avg.copy_(self.generator.backbone.mapping.w_avg)
