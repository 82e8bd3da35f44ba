"""Fits the generator to each target from its own camera, while a small discriminator restores the detail."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import l1_loss, mse_loss
from torch.optim import Optimizer

from podia.models.cameras import angles_of, mirror
from podia.models.devices import Batch, place, tensor_cores, upload
from podia.models.eg3d.discriminator import MicroBatch
from podia.models.eg3d.generator import Generator, TriPlaneField
from podia.models.eg3d.updates import Accumulator, freeze_styles, update_ema
from podia.models.encoders import Encoder, map_distance
from podia.models.fit import priors
from podia.models.fit.config import FitConfig
from podia.models.fit.latents import assign_latents, prime_mapping
from podia.models.fit.muon import Muon
from podia.models.fit.patches import PatchDiscriminator, attention, looks_real_where, surface_code
from podia.models.fit.registration import Corrections, moved
from podia.models.images import from_bytes, resize
from podia.models.metrics.geometry import surface_points
from podia.models.radiance import Rendering
from podia.models.seeding import seeded, shuffled_rows
from podia.models.team import ALONE, Team
from podia.models.training import Parts, scale_rate, warm_then_decay

WARM_UP = 0.05
SETTLING = 0.15  # the part of the run before the renders are near enough to correct cameras by
PRIOR_POINTS = 1024
NUDGE = 0.02  # of the box
LOSSES = ("pixels", "perceptual", "generator", "discriminator", "priors")


class Examples(NamedTuple):
    """A batch of targets with all its randomness, drawn beforehand so that splitting it changes nothing."""

    images: Tensor  # [N, 3, R, R]
    z: Tensor  # [N, Z]
    cameras: Tensor  # [N, 25], as labelled
    twists: Tensor  # [N, 6], their corrections
    points: Tensor  # [N, M, 3] in the box
    shrink: Tensor  # [N, M, 1]
    nudges: Tensor  # [N, M, 3]


class Fitter:
    """Adapts `generator` in place. The mapping network always sees the frontal camera, as it does in a render."""

    def __init__(
        self,
        config: FitConfig,
        generator: Generator,
        pixels: Tensor,  # [N, 3, R, R] bytes
        cameras: Tensor,  # [N, 25]
        seeds: Sequence[int],  # of each target's source
        encoder: Encoder | None,
        micro_batch: int,
        team: Team = ALONE,
    ) -> None:
        self.config, self.pixels, self.cameras, self.encoder = config, pixels, cameras, encoder
        self.generator, self.device, self.team = generator.requires_grad_(), generator.device, team
        own = generator.latents(seeds).cpu()
        looks = assign_latents(pixels, angles_of(cameras), own, config.components, config.lopsided)
        self.latents = looks.latents
        maps, _ = self._maps(from_bytes(upload(pixels[:1], self.device)))
        with seeded(config.seed, "start"):
            self.discriminator = place(PatchDiscriminator([x.shape[1] for x in maps], config.patch_width), self.device)
            if config.style_spread:
                prime_mapping(generator, looks, config.style_spread, config.steps)
        if config.freeze_styles:
            freeze_styles(generator)
        self.ema = copy.deepcopy(generator).requires_grad_(False)
        self.corrections = Corrections(len(pixels), config.turn_slack, config.shift_slack).to(self.device)
        self.optimisers = _optimisers(generator, config)
        self.discriminator_adam = torch.optim.Adam(
            self.discriminator.parameters(), config.patch_rate, (0.0, 0.99), fused=True
        )
        self.accumulator = Accumulator(config.batch, Batch(min(micro_batch, config.batch)), team, self.device)

    @property
    def parts(self) -> Parts:
        names = ("generator", "discriminator", "ema", "discriminator_adam", "corrections")
        return {name: getattr(self, name) for name in names} | self.optimisers

    @torch.no_grad()
    def result(self) -> Generator:
        """The moving average, with the mean style that truncation pulls toward."""
        styles = self.ema.styles(self.ema.latents(range(4096)))
        self.ema.backbone.mapping.w_avg.copy_(styles[:, 0].mean(0))
        return self.ema

    @tensor_cores()
    def step(self, index: int) -> dict[str, Tensor]:
        config = self.config
        rows = shuffled_rows(config.seed, index, config.batch, len(self.pixels))
        flipped = torch.rand(config.batch) < 0.5
        examples, noise = self._draw(rows, flipped), self.generator.draw_noise(config.batch)
        corrects = index >= SETTLING * config.steps
        twists = torch.zeros_like(examples.twists)
        losses = twists.new_zeros(config.batch, len(LOSSES))

        def loss(part: MicroBatch) -> Tensor:
            own, own_noise = Examples(*map(part, examples)), noise.of(part)
            ws, cameras = self.generator.styles(own.z), moved(own.cameras, own.twists)
            field = self.generator.field(ws, own_noise)
            made = self.generator.view(field, ws, cameras, own_noise)
            if corrects:
                part.fill(twists, self.corrections.improved(made, own.images, own.cameras, own.twists))
            terms = self._losses(made, field, cameras, own)
            part.fill(losses, terms.expand(len(part), -1))
            return terms.sum()

        for optimiser in self.optimisers.values():
            scale_rate(optimiser, warm_then_decay(config.steps, WARM_UP)(index))
        self.discriminator.update_norms()
        self.accumulator.descend([*self.optimisers.values(), self.discriminator_adam], loss)
        self.team.add_up([twists, losses])
        self.corrections.write(rows, flipped, twists)
        update_ema(self.ema, self.generator, config.batch, config.ema_kimg)
        means = dict(zip(LOSSES, losses.mean(0), strict=True))
        return {name: mean for name, mean in means.items() if name != "perceptual" or config.perceptual_weight}

    def _draw(self, rows: Tensor, flipped: Tensor) -> Examples:
        pixels, box = upload(self.pixels[rows], self.device), self.generator.config.volume.box
        cameras = torch.where(flipped[:, None], mirror(self.cameras[rows]), self.cameras[rows])
        return Examples(
            images=from_bytes(torch.where(upload(flipped, self.device).view(-1, 1, 1, 1), pixels.flip(3), pixels)),
            z=upload(self.latents[flipped.long(), rows], self.device),
            cameras=upload(cameras, self.device),
            twists=self.corrections.read(rows, flipped),
            points=box * (torch.rand(len(rows), PRIOR_POINTS, 3, device=self.device) - 0.5),
            shrink=1 - torch.rand(len(rows), PRIOR_POINTS, 1, device=self.device) / 2,
            nudges=box * NUDGE * torch.randn(len(rows), PRIOR_POINTS, 3, device=self.device),
        )

    def _losses(self, made: Rendering, field: TriPlaneField, cameras: Tensor, examples: Examples) -> Tensor:
        """As LOSSES names them. Each network gets a gradient only from its own, so one backward pass serves both."""
        config, image, raw = self.config, made.image.float(), made.raw.float()
        surface = surface_points(made, cameras)
        (fake, fake_features), (real, real_features) = self._maps(image), self._maps(examples.images)
        pixels = l1_loss(image, examples.images) + l1_loss(raw, resize(examples.images, raw.shape[-1]))
        pixels = pixels + 2 * mse_loss(image, examples.images)  # a median would lose what is small
        perceptual = map_distance(fake_features, real_features).mean() if self.encoder else pixels.new_zeros([])
        code = surface_code(surface.detach(), made.opacity.detach(), self.generator.config.volume.box)
        return torch.stack(
            [
                config.pixel_weight * pixels,
                config.perceptual_weight * perceptual,
                *self._adversarial_losses(real, fake, cameras, code),
                self._priors(field, surface, made.opacity, examples),
            ]
        )

    def _maps(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """What the discriminator's heads see of images, and the perceptual network's maps."""
        features = self.encoder.unit_maps(images) if self.encoder else []
        seen = [resize(images, min(size, images.shape[-1])) for size in self.config.patch_sizes]
        if self.config.feature_weight:
            seen += [x * x.shape[1] ** 0.5 for x in features[1:]]
        return seen, features

    def _adversarial_losses(
        self, real: list[Tensor], fake: list[Tensor], cameras: Tensor, code: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The generator's and the discriminator's."""
        config, weights = self.config, attention(real[0], fake[0], self.config.patch_focus)
        self.discriminator.requires_grad_(False)
        try:
            verdicts = torch.stack([looks_real_where(x, weights) for x in self.discriminator(fake, cameras, code)])
        finally:  # a GPU that runs out of memory starts the batch again
            self.discriminator.requires_grad_()
        of_pixels, of_features = verdicts.tensor_split([len(config.patch_sizes)])
        both = [torch.cat([one, other.detach()]) for one, other in zip(real, fake, strict=True)]
        logits = (x.chunk(2) for x in self.discriminator(both, cameras.repeat(2, 1), code.repeat(2, 1, 1, 1)))
        errors = [looks_real_where(true, weights) + looks_real_where(-false, weights) for true, false in logits]
        generator_loss = config.patch_weight * of_pixels.mean() + config.feature_weight * of_features.sum()
        return generator_loss, torch.stack(errors).mean()

    def _priors(self, field: TriPlaneField, surface: Tensor, opacity: Tensor, examples: Examples) -> Tensor:
        config, total = self.config, self.config.opacity_weight * opacity.mean()
        if config.dome_weight:
            total = total + config.dome_weight * priors.off_dome(surface / field.config.volume.box, opacity.detach())
        stride = -(-surface.shape[1] // PRIOR_POINTS) | 1  # odd, so that the rays kept form no columns
        surface, opacity = surface.detach()[:, ::stride], opacity.detach().flatten(1)[:, ::stride]
        if config.solid_weight:
            total = total + config.solid_weight * priors.hollowness(field, examples.points, examples.shrink)
        if config.smooth_weight:
            nudges = examples.nudges[:, : surface.shape[1]]
            total = total + config.smooth_weight * priors.roughness(field, surface, opacity, nudges)
        if config.symmetry_weight:
            total = total + config.symmetry_weight * priors.asymmetry(field, surface, opacity)
        return total


def _optimisers(generator: Generator, config: FitConfig) -> dict[str, Optimizer]:
    kernels = [weight for weight in generator.parameters() if config.muon_rate and weight.shape[2:] == (3, 3)]
    rest = [weight for weight in generator.parameters() if all(weight is not kernel for kernel in kernels)]
    adam = torch.optim.Adam(rest, config.learning_rate, config.betas, fused=True)
    return {"generator_adam": adam} | ({"generator_muon": Muon(kernels, config.muon_rate)} if kernels else {})
