"""A step of CG-NeRF's training as one would first write it: float32, eager, and each equation as it is printed."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, interpolate, leaky_relu, softplus

from podia.models.cameras import rays
from podia.models.cgnerf.discriminator import Block, Critic
from podia.models.cgnerf.generator import STORED, CgNerf
from podia.models.cgnerf.training import CgNerfTrainer, Draw

Loss = Callable[[CgNerfTrainer, Draw], Tensor]


def plain_image(generator: CgNerf, z: Tensor, draw: Draw) -> Tensor:
    config, size = generator.config, generator.config.render_resolution
    (origins, directions), (near, far) = rays(draw.cameras, size), config.volume.limits or (0, 0)
    depths = near + (far - near) * (torch.arange(config.samples, device=z.device) + draw.jitter) / (config.samples - 1)
    hidden = (origins[:, :, None] + depths[..., None] * directions[:, :, None]) * (2 / config.depth)
    for index, (layer, style) in enumerate(
        zip(generator.siren, generator.styles(z, draw.condition).unbind(1), strict=True)
    ):
        if index == config.shape_layers:
            density = config.density_gain * generator.to_density(hidden)
            hidden = torch.cat([hidden, directions[:, :, None].expand(*depths.shape, 3)], -1)
        frequency, phase = style[:, None, None].chunk(2, -1)
        hidden = torch.sin((15 * frequency + 30) / STORED * layer(hidden) + phase)
    alpha = 1 - torch.exp(-softplus((density[:, :, 1:] + density[:, :, :-1]) / 2 - 1) * depths.diff()[..., None])
    light = torch.cumprod(torch.cat([torch.ones_like(alpha[:, :, :1]), 1 - alpha[:, :, :-1] + 1e-10], 2), 2)
    x = (alpha * light * (hidden[:, :, 1:] + hidden[:, :, :-1]) / 2).sum(2).mT.unflatten(2, (size, size))
    first, second, third = generator.decoder
    x = third(interpolate(second(interpolate(first(x), scale_factor=2)), scale_factor=2))
    image: Tensor = generator.to_image(leaky_relu(x, 0.2))
    return image


def plain_verdict(critic: Critic, images: Tensor, matching: Tensor) -> tuple[Tensor, Tensor]:
    def through(block: Block, x: Tensor) -> Tensor:
        y, axis = x, torch.linspace(-1, 1, x.shape[-1], device=x.device)
        coordinates = torch.stack(torch.meshgrid(axis, axis, indexing="ij")).expand(len(x), -1, -1, -1)
        for conv in (block.first, block.second):
            y = leaky_relu(conv2d(torch.cat([y, coordinates], 1), conv.weight, conv.bias, padding=1), 0.2)
        return avg_pool2d(y + (block.skip(x) if block.skip else x), 2) / math.sqrt(2)

    x = leaky_relu(critic.adapter(images), 0.2)
    for block in critic.blocks:
        x = through(block, x)  # type: ignore[arg-type]
    output = critic.out(through(critic.joint, torch.cat([x, matching[..., None, None].expand(-1, -1, 4, 4)], 1)))
    return output[:, 0, 0, 0], output[:, 1:, 0, 0]


def plain_generator_loss(trainer: CgNerfTrainer, draw: Draw) -> Tensor:
    one, other = (plain_image(trainer.generator, z, draw) for z in (draw.z, draw.other_z))
    logits, pose = plain_verdict(trainer.critic, one, draw.matching(draw.z))
    _, other_pose = plain_verdict(trainer.critic, other, draw.matching(draw.other_z))
    draw.fake.copy_(one.detach())
    poses = (1 - torch.cos(pose - draw.angles)).mean() + (1 - torch.cos(pose - other_pose)).mean()
    config = trainer.config
    return softplus(-logits).mean() + config.pose_weight * poses - config.diversity_weight * (one - other).abs().mean()


def plain_critic_loss(trainer: CgNerfTrainer, draw: Draw) -> Tensor:
    real, matching = draw.real.detach().requires_grad_(), draw.matching(draw.z).requires_grad_()
    matched, _ = plain_verdict(trainer.critic, real, matching)
    mismatched, _ = plain_verdict(trainer.critic, draw.real, draw.matching(draw.z, wrong=True))
    fake, pose = plain_verdict(trainer.critic, draw.fake, matching)
    slopes = torch.autograd.grad(matched.sum(), (real, matching), create_graph=True)
    penalty = (slopes[0].flatten(1).norm(dim=1) + slopes[1].norm(dim=1)) ** 6
    loss: Tensor = (
        softplus(-matched) + (softplus(mismatched) + softplus(fake)) / 2 + trainer.config.penalty_weight * penalty
    )
    return loss.mean() + trainer.config.pose_weight * (1 - torch.cos(pose - draw.angles)).mean()


def plain_step(trainer: CgNerfTrainer) -> None:
    """It splits a batch as the trainer does, to fit in memory."""
    draw = trainer.draw()
    for adam, loss in ((trainer.generator_adam, plain_generator_loss), (trainer.critic_adam, plain_critic_loss)):
        trainer.critic.requires_grad_(adam is trainer.critic_adam)

        def accumulate(size: int, adam: torch.optim.Adam = adam, loss: Loss = loss) -> None:
            adam.zero_grad()
            for part in draw.parts(size):
                (loss(trainer, part) * len(part.z) / len(draw.z)).backward()

        trainer.micro_batch.fit(accumulate)
        adam.step()
