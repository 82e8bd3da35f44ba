"""Fits mini's EG3D generators to the world directly, which is far quicker than adversarial training."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, l1_loss, smooth_l1_loss

from podia.models.eg3d.discriminator import Discriminator, DiscriminatorConfig
from podia.models.eg3d.generator import Generator, GeneratorConfig, UpsamplerConfig
from podia.models.eg3d.layers import unit_variance
from podia.models.eg3d.losses import Distortion, looks_fake, looks_real, r1_penalty
from podia.models.files import Snapshot, save_network
from podia.models.images import resize
from podia.models.mini.photos import KIND_NAMES, Photos, photograph
from podia.models.mini.species import make_head
from podia.models.mini.workshop import Workshop
from podia.models.mini.world import POSES, RESOLUTION, RIG
from podia.models.volume import Volume

GENERATOR = GeneratorConfig(
    z_dim=16,
    w_dim=32,
    camera_scale=0,
    widths=(48, 48, 48, 32, 16),
    plane_channels=8,
    plane_axes=("xy", "xz", "zy"),
    decoder_width=16,
    density_gain=10,
    feature_channels=8,
    render_resolution=32,
    volume=Volume(box=0.7, limits=(2.37, 2.97), coarse_samples=14, fine_samples=10, white_background=True),
    upsampler=UpsamplerConfig(input_resolution=32, output_resolution=RESOLUTION, widths=(32, 16), clamp=None),
    rig=RIG,
)
DISCRIMINATOR = DiscriminatorConfig(widths=(64, 64, 48, 32, 16), mapping_layers=2, clamp=None)
DOMAINS = ("human", "cat")
BATCH = 8


def _portraits(kind: str, count: int) -> Photos:
    """The mapping network sees a latent only after scaling it to unit variance, so that is what decides the head."""
    latents = unit_variance(torch.randn(count, GENERATOR.z_dim))
    return photograph(torch.full([count], KIND_NAMES.index(kind)), latents, *POSES.angles(torch.rand(count, 2)))


def _portraits_of(shop: Workshop, kind: str) -> Photos:
    return shop.photos(kind, partial(_portraits, kind), 2500)


def build_generator(shop: Workshop, kind: str) -> None:
    photos, generator, size = _portraits_of(shop, kind), Generator(GENERATOR), GENERATOR.render_resolution

    def loss() -> Tensor:
        rows = photos.draw(BATCH)
        images, latents, coverage = photos.images(rows), photos.latents[rows], photos.coverage[rows].float()
        ws, noise = generator.styles(latents), generator.draw_noise(BATCH)
        field = generator.field(ws, noise)
        fitted = generator.view(field, ws, photos.cameras(rows), noise)
        opacity = avg_pool2d(coverage, 2)
        depth_error = fitted.depth * opacity - avg_pool2d(photos.depth[rows] * coverage, 2)
        points = (torch.rand(BATCH, 2048, 3) - 0.5) * GENERATOR.volume.box
        distance = torch.stack([make_head(kind, latent).distance(p) for latent, p in zip(latents, points, strict=True)])
        # Only mildly negative outside, so that adaptation still has a gradient with which to grow a muzzle there.
        density = (10 - 4000 * distance).clamp(-10, 150)
        return (
            l1_loss(fitted.image, images)
            + 4 * sum((fitted.image - images).diff(dim=axis).square().mean() for axis in (2, 3))  # eyes are small
            + l1_loss(fitted.raw, resize(images, size))
            + l1_loss(fitted.opacity, opacity)
            + 3 * depth_error.abs().mean()
            + smooth_l1_loss(field.density(points) / 200, density / 200, beta=0.02)
        )

    shop.fit(generator, loss, steps=3000, learning_rate=0.03)
    generator.backbone.mapping.w_avg.copy_(generator.styles(photos.latents)[:, 0].mean(0))
    save_network(generator, shop.out / kind, torch.float16)


def build_discriminator(shop: Workshop) -> None:
    """The generators are too good to teach it about pose, so a true image under the wrong camera is also a fake."""
    domains = [(_portraits_of(shop, kind), Snapshot(shop.out / kind).generator()) for kind in DOMAINS]
    discriminator = Discriminator(DISCRIMINATOR)

    def loss() -> Tensor:
        photos, generator = domains[int(torch.randint(len(domains), []))]
        rows = photos.draw(BATCH)
        cameras = photos.cameras(rows)
        fake = generator(generator.styles(torch.randn(BATCH, GENERATOR.z_dim)), cameras, generator.draw_noise(BATCH))
        image, raw = Distortion().of_real(photos.images(rows), GENERATOR.render_resolution)
        real_logits = discriminator(image.requires_grad_(), raw.requires_grad_(), cameras)
        fake_logits = torch.cat(
            [discriminator(fake.image, fake.raw, cameras), discriminator(image, raw, cameras.roll(1, 0))]
        )
        return looks_real(real_logits) + looks_fake(fake_logits) + 0.5 * r1_penalty(real_logits, (image, raw)).mean()

    shop.fit(discriminator, loss, steps=1000, learning_rate=0.01)
    save_network(discriminator, shop.out / "discriminator", torch.float16)
