"""Tuning a generator on a frozen model's opinion of its images, with no target set."""

import copy
import math
import re
from collections.abc import Callable, Sequence

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from podia.config import Config
from podia.models.cameras import PoseRange
from podia.models.devices import mixed_precision, tensor_cores
from podia.models.eg3d.finetune import Beta
from podia.models.eg3d.generator import Generator
from podia.models.encoders import Clip
from podia.models.training import Parts
from podia.models.views import render_seeds

CHECKED_SEEDS = 16

# From the tuned generator's images, the source's, and each image's index into the texts, to named losses.
Guidance = Callable[[Tensor, Tensor, Tensor], dict[str, Tensor]]


class GuidedConfig(Config):
    steps: PositiveInt = 2000
    batch: PositiveInt
    learning_rate: PositiveFloat
    betas: tuple[Beta, Beta] = (0.0, 0.99**0.8)
    trains: re.Pattern[str] = re.compile(r"^backbone\.synthesis\.(?!.*torgb)")
    """The parameters whose names this finds."""
    checks: NonNegativeInt = 20
    """Early stopping: the result is the best match to the text at so many even intervals. With 0, it is the last."""
    seed: int = 0


class Best(nn.Module):
    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.generator = copy.deepcopy(generator).requires_grad_(False)
        self.match, self.steps = nn.Buffer(torch.tensor(-math.inf)), nn.Buffer(torch.tensor(0))


class GuidedTuner:
    """Adapts `generator` in place. The result is `best.generator`."""

    def __init__(
        self,
        config: GuidedConfig,
        generator: Generator,
        poses: PoseRange,
        guidance: Guidance,
        clip: Clip,
        texts: Sequence[str],
    ) -> None:
        self.config, self.generator, self.poses, self.guidance = config, generator, poses, guidance
        self.clip, self.texts = clip, clip.embed_texts(texts)
        self.source, self.best = copy.deepcopy(generator), Best(generator)
        trained = [x.requires_grad_() for name, x in generator.named_parameters() if config.trains.search(name)]
        self.adam = torch.optim.Adam(trained, config.learning_rate, config.betas, fused=True)
        self.due = {math.ceil(config.steps * (n + 1) / config.checks) for n in range(config.checks)} | {config.steps}

    @property
    def parts(self) -> Parts:
        return {"generator": self.generator, "best": self.best, "adam": self.adam}

    @tensor_cores()
    def step(self, index: int) -> dict[str, Tensor]:
        generator, batch = self.generator, self.config.batch
        z, noise = torch.randn(batch, generator.config.z_dim, device=generator.device), generator.draw_noise(batch)
        cameras = generator.config.rig.cameras(*self.poses.angles(torch.rand(batch, 2)))
        with mixed_precision(generator.device):
            with torch.no_grad():
                before = self.source(self.source.styles(z), cameras, noise).image
            after = generator(generator.styles(z), cameras, noise).image
        losses = self.guidance(after.float(), before.float(), self._text_of(z))
        self.adam.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        self.adam.step()
        return losses | ({"text_match": self._check(index + 1)} if index + 1 in self.due else {})

    def _text_of(self, z: Tensor) -> Tensor:
        """Several texts share the latent space equally, so that one identity is always pulled toward one text."""
        return (torch.special.ndtr(z[:, 0]) * len(self.texts)).long().clamp_max(len(self.texts) - 1)

    @torch.no_grad()
    def _check(self, steps: int) -> Tensor:
        cameras = self.generator.config.rig.cameras(*self.poses.orbit(CHECKED_SEEDS))
        images = torch.cat([render_seeds(self.generator, [n], camera, 1) for n, camera in enumerate(cameras.split(1))])
        match = (self.clip.embed(images.clamp(-1, 1)) @ self.texts.T).amax(1).mean()
        if match > self.best.match:
            self.best.generator.load_state_dict(self.generator.state_dict())
            self.best.match.fill_(float(match))
            self.best.steps.fill_(steps)
        return match
