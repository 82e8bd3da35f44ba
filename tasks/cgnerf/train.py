"""One phase of CG-NeRF's training. Each starts from the last one's networks, so a changed phase reuses the earlier."""

from functools import partial

import torch
from torch.nn.functional import normalize

from podia.models.cgnerf.discriminator import Critic, CriticConfig, Widths
from podia.models.cgnerf.generator import Architecture, CgNerf, CgNerfConfig, Conditioning
from podia.models.cgnerf.training import CgNerfTrainer, Examples, PosePrior, TrainingConfig
from podia.models.devices import place
from podia.models.files import Snapshot, save_network
from podia.models.images import from_bytes, to_pictures, usable_pictures
from podia.models.seeding import seeded
from podia.storage.manifest import Figures
from podia.tasks.cgnerf.prepare import ConditionsConfig, read_examples
from podia.tasks.job import SHOWN, Job
from podia.tasks.references import Model, Output
from podia.tasks.stage import stage

PHOTOGRAPHED = 4


@stage(version=1)
def cgnerf(
    job: Job,
    config: TrainingConfig,
    architecture: Architecture,
    widths: Widths,
    poses: PosePrior,
    forms: ConditionsConfig,
    start: Output | None,
    pictures: Output,
    sets: Output,
    vectors: Output,
    encoder: Model,
) -> Figures:
    """Trains the generator and the discriminator, and shows held-out conditions as it goes."""
    examples, held_out = (
        read_examples(job, name, architecture.resolution, forms.kinds, pictures, sets, vectors, encoder)
        for name in ("train", "validation")
    )
    with seeded(config.seed, "start"):
        shown = held_out.conditions(torch.arange(len(held_out.pixels))[:SHOWN], forms.kinds[0]).to(job.device)
        conditioning = Conditioning(encoder=encoder.public, digest=encoder.digest, size=shown.shape[1], **dict(forms))
        generator, critic = _networks(job, start, CgNerfConfig(conditioning=conditioning, **dict(architecture)), widths)
    generator.condition.copy_(normalize(shown[:1]))
    trainer = CgNerfTrainer(config, poses, generator, critic, examples, job.batch("cgnerf"))
    figures = job.train(
        trainer, config.steps, config.seed, partial(_views, trainer.average, shown[:PHOTOGRAPHED], poses.yaw / 2)
    )
    _show(job, trainer.average, held_out, shown, min(poses.yaw, 45))
    save_network(trainer.average, job.folder)
    save_network(critic, job.folder)
    return figures


cgnerf_fit, cgnerf_warmup = cgnerf.named("cgnerf-fit"), cgnerf.named("cgnerf-warmup")


def _networks(job: Job, start: Output | None, config: CgNerfConfig, widths: Widths) -> tuple[CgNerf, Critic]:
    if start:
        with job.folder_of(start) as folder:
            return Snapshot(folder).cgnerf(job.device), Snapshot(folder).critic(job.device)
    critic = Critic(CriticConfig(matching_size=config.conditioning.size + config.z_dim, **dict(widths)))
    return place(CgNerf(config), job.device), place(critic, job.device)


@torch.no_grad()
def _views(generator: CgNerf, conditions: torch.Tensor, yaw: float) -> torch.Tensor:
    ws = generator.styles(generator.latents(range(len(conditions))), conditions)
    return torch.cat([generator(one, generator.config.rig.cameras(yaw)).image for one in ws.split(1)])


def _show(job: Job, generator: CgNerf, held_out: Examples, conditions: torch.Tensor, yaw: float) -> None:
    """Real pictures above three views of what is made from each. A generator that has gone blank fails the stage."""
    made = [
        usable_pictures(_views(generator, conditions, turn * yaw), "Training diverged: the generator")
        for turn in (-1, 0, 1)
    ]
    job.show(to_pictures(from_bytes(held_out.pixels[:SHOWN])), *made)
