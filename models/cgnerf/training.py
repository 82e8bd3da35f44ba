"""Training CG-NeRF (section 2.2)."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, l1_loss, mse_loss

from podia.config import Config
from podia.models.cgnerf.conditions import some_tokens
from podia.models.cgnerf.discriminator import Critic
from podia.models.cgnerf.generator import CgNerf, unit_scale
from podia.models.cgnerf.losses import diversity, matching_loss, matching_penalty, pose_distance
from podia.models.devices import Batch, mixed_precision, tensor_cores, upload
from podia.models.eg3d.finetune import Beta
from podia.models.eg3d.losses import looks_real
from podia.models.encoders import Clip
from podia.models.images import from_bytes
from podia.models.training import Parts, scale_rate, warm_then_decay

STEEPEST = 89.9  # degrees of pitch; straight above, a camera has no up
WHITE = 0.95
Losses = dict[str, Tensor]


class PosePrior(Config):
    """In degrees."""

    kind: Literal["gaussian", "uniform"] = "gaussian"
    yaw: NonNegativeFloat = 17.19
    """The standard deviation, or half the range."""
    pitch: NonNegativeFloat = 8.88
    mean_pitch: float = 0.0

    def draw(self, count: int, stream: torch.Generator | None = None) -> Tensor:
        """Yaw and pitch [count, 2]."""
        gaussian = self.kind == "gaussian"
        unit = torch.randn(count, 2, generator=stream) if gaussian else 2 * torch.rand(count, 2, generator=stream) - 1
        pitch = (self.mean_pitch + self.pitch * unit[:, 1]).clamp(-STEEPEST, STEEPEST)
        return torch.stack([self.yaw * unit[:, 0], pitch], 1)


class TrainingConfig(Config):
    """One phase of training."""

    steps: NonNegativeInt
    batch: Annotated[int, Field(ge=2)] = 16
    learning_rate: PositiveFloat = 4e-4
    discriminator_pace: PositiveFloat = 1.0
    mapping_pace: PositiveFloat = 0.05
    """The mapping networks' share of the rate, as in pi-GAN. Frequencies that grow quickly turn the field to noise."""
    decay: bool = False
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    penalty_weight: NonNegativeFloat = 2.0
    penalty_interval: PositiveInt = 1
    pose_weight: NonNegativeFloat = 30.0
    diversity_weight: NonNegativeFloat = 0.0
    pose_penalty: bool = True
    """With the diversity loss, also hold the two images to one pose."""
    fit_weight: NonNegativeFloat = 0.0
    """On the difference from each real image, seen through its own camera or, if it has none, from the front."""
    adversarial: bool = True
    average: Beta = 0.999
    """The decay of the average of weights that is the result."""
    seed: int = 0


@dataclass
class Examples:
    pixels: Tensor  # [N, 3, R, R] bytes
    vectors: dict[str, Tensor]  # [N, D] for each kind of picture
    captions: list[list[list[int]]]  # the tokens of each of a row's captions
    angles: Tensor | None  # [N, 2] degrees
    clip: Clip | None

    def conditions(self, rows: Tensor, kind: str) -> Tensor:
        """Unit vectors [len(rows), D]."""
        if kind != "text":
            return self.vectors[kind][rows]
        assert self.clip
        chosen = [(own := self.captions[row])[torch.randint(len(own), [])] for row in rows]
        return self.clip.embed_tokens([some_tokens(tokens) for tokens in chosen])


class Draw(NamedTuple):
    """All of a step's randomness, so that splitting its batch changes nothing."""

    real: Tensor
    real_angles: Tensor  # radians; zeros if they are not known
    real_cameras: Tensor
    condition: Tensor
    wrong_condition: Tensor
    z: Tensor
    other_z: Tensor
    angles: Tensor
    cameras: Tensor
    jitter: Tensor
    fake: Tensor  # filled by the generator's update, for the discriminator's

    def parts(self, size: int) -> Iterator["Draw"]:
        return map(Draw._make, zip(*(x.split(size) for x in self), strict=True))

    def matching(self, z: Tensor, wrong: bool = False) -> Tensor:
        return torch.cat([unit_scale(self.wrong_condition if wrong else self.condition), z], 1)


class CgNerfTrainer:
    """Trains `generator` and `critic` in place. The result is `average`."""

    def __init__(
        self,
        config: TrainingConfig,
        poses: PosePrior,
        generator: CgNerf,
        critic: Critic,
        examples: Examples,
        micro_batch: Batch,
    ) -> None:
        self.config, self.poses, self.examples, self.micro_batch = config, poses, examples, micro_batch
        self.average = copy.deepcopy(generator).requires_grad_(False)
        self.generator, self.critic, self.device = generator.requires_grad_(), critic, generator.device
        named = dict(generator.named_parameters())
        groups = [{"params": [x for name, x in named.items() if ("mapping" in name) == maps]} for maps in (False, True)]
        self.generator_adam, self.critic_adam = (
            torch.optim.Adam(weights, config.learning_rate * pace, config.betas, fused=True)
            for weights, pace in ((groups, 1), (list(critic.parameters()), config.discriminator_pace))
        )

    @property
    def parts(self) -> Parts:
        return {
            name: getattr(self, name) for name in ("generator", "critic", "average", "generator_adam", "critic_adam")
        }

    @tensor_cores()
    def step(self, index: int) -> Losses:
        config, draw = self.config, self.draw()
        for adam in (self.generator_adam, self.critic_adam):
            scale_rate(adam, warm_then_decay(config.steps)(index) if config.decay else 1)
        self.generator_adam.param_groups[1]["lr"] *= config.mapping_pace
        self.critic.requires_grad_(False)
        losses = self._descend(self.generator_adam, self.generator_losses, draw)
        self.critic.requires_grad_()
        if config.adversarial:
            penalise = index % config.penalty_interval == 0
            losses |= self._descend(self.critic_adam, lambda part: self.critic_losses(part, penalise), draw)
        with torch.no_grad():  # shorter at first, so that the average forgets its start
            weight = 1 - min(config.average, (1 + index) / (10 + index))
            torch._foreach_lerp_(list(self.average.parameters()), list(self.generator.parameters()), weight)
        return losses

    def generator_losses(self, draw: Draw) -> Losses:
        config, losses = self.config, {}
        if config.fit_weight:
            losses["fit"] = config.fit_weight * self._misfit(draw)
        if not config.adversarial:
            return losses
        draw.fake.copy_((fake := self._render(draw, draw.z)).detach())
        logits, pose = self.critic(self.critic.look(fake), draw.matching(draw.z))
        losses |= {"generator": looks_real(logits), "pose": config.pose_weight * pose_distance(pose, draw.angles)}
        if config.diversity_weight:
            other = self._render(draw, draw.other_z)
            losses["diversity"] = -config.diversity_weight * diversity(fake, other)
            if config.pose_penalty:
                _, other_pose = self.critic(self.critic.look(other), draw.matching(draw.other_z))
                losses["pose_penalty"] = config.pose_weight * pose_distance(pose, other_pose)
        return losses

    def critic_losses(self, draw: Draw, penalise: bool) -> Losses:
        config, critic = self.config, self.critic
        real, matching = draw.real.detach().requires_grad_(penalise), draw.matching(draw.z).requires_grad_(penalise)
        real_logits, real_pose = critic(features := critic.look(real), matching)
        mismatched, _ = critic(features, draw.matching(draw.z, wrong=True))
        fake_logits, fake_pose = critic(critic.look(draw.fake), matching)
        # True cameras, where there are any, keep the two networks from agreeing on a pose of their own.
        estimate, truth = (fake_pose, draw.angles) if self.examples.angles is None else (real_pose, draw.real_angles)
        losses = {"discriminator": matching_loss(real_logits, mismatched, fake_logits)}
        losses["pose_estimate"] = config.pose_weight * pose_distance(estimate, truth)
        if penalise:
            weight = config.penalty_weight * config.penalty_interval
            losses["penalty"] = weight * matching_penalty(real_logits, real, matching)
        return losses

    def _misfit(self, draw: Draw) -> Tensor:
        """Against a plain white background, the outline also says where the volume is empty."""
        z = draw.z * (not self.config.adversarial)  # with a discriminator, only the average codes are held
        seen = self.generator(self.generator.styles(z, draw.condition), draw.real_cameras, draw.jitter)
        outline = avg_pool2d((draw.real.amin(1, keepdim=True) < WHITE).float(), 4)
        return l1_loss(seen.image, draw.real) + self.generator.config.plain_background * mse_loss(seen.opacity, outline)

    def _render(self, draw: Draw, z: Tensor) -> Tensor:
        image: Tensor = self.generator(self.generator.styles(z, draw.condition), draw.cameras, draw.jitter).image
        return image

    @torch.no_grad()
    def draw(self) -> Draw:
        examples, shape, batch = self.examples, self.generator.config, self.config.batch
        rows, kinds = torch.randint(len(examples.pixels), [batch]), shape.conditioning.kinds
        options = torch.stack([upload(examples.conditions(rows, kind), self.device) for kind in kinds])
        taken = upload(torch.randint(len(kinds), [batch]), self.device)
        condition = options[taken, torch.arange(batch, device=self.device)]
        angles = self.poses.draw(batch)
        real_angles = torch.zeros(batch, 2) if examples.angles is None else examples.angles[rows]
        real = from_bytes(upload(examples.pixels[rows], self.device))
        z, other_z = torch.randn(2, batch, shape.z_dim, device=self.device)
        return Draw(
            real=real,
            real_angles=upload(real_angles.deg2rad(), self.device),
            real_cameras=upload(shape.rig.cameras(*real_angles.T), self.device),
            condition=condition,
            wrong_condition=condition.roll(1, 0),
            z=z,
            other_z=other_z,
            angles=upload(angles.deg2rad(), self.device),
            cameras=upload(shape.rig.cameras(*angles.T), self.device),
            jitter=torch.rand(batch, shape.render_resolution**2, shape.samples, device=self.device),
            fake=torch.empty_like(real),
        )

    def _descend(self, adam: torch.optim.Adam, losses: Callable[[Draw], Losses], draw: Draw) -> Losses:
        def accumulate(size: int) -> Losses:
            totals: Losses = {}
            adam.zero_grad()
            for part in draw.parts(size):
                with mixed_precision(self.device):
                    shares = {name: loss * (len(part.z) / len(draw.z)) for name, loss in losses(part).items()}
                torch.autograd.backward(list(shares.values()))
                totals = {name: totals.get(name, 0) + share.detach() for name, share in shares.items()}
            return totals

        totals = self.micro_batch.fit(accumulate)
        nn.utils.clip_grad_norm_([x for group in adam.param_groups for x in group["params"]], 10.0, foreach=True)
        adam.step()
        return totals
