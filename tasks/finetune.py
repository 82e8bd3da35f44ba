"""The adapted generator."""

from functools import cache, partial
from statistics import pstdev

import torch
from PIL.Image import Image

from podia.errors import DivergedError
from podia.models.devices import place
from podia.models.eg3d.discriminator import Discriminator, DiscriminatorConfig
from podia.models.eg3d.finetune import FinetuneConfig, Finetuner
from podia.models.eg3d.generator import Generator
from podia.models.files import Snapshot, save_network
from podia.models.images import resize, usable_pictures
from podia.models.metrics.geometry import flatness
from podia.models.metrics.problems import MOST_FLATNESS, narrow_poses
from podia.models.seeding import seeded
from podia.models.views import Subject
from podia.storage.manifest import Figures
from podia.storage.shards import Row
from podia.tasks.job import SHOWN, Job, pixels_of
from podia.tasks.progress import log
from podia.tasks.references import Model, Output
from podia.tasks.stage import stage

LARGEST_FINAL_LOSS = 100.0  # about 1 while the two networks are a match for each other
LEAST_COVERAGE = 0.01  # of the frame


@stage(version=1, split="ranks")
def finetune(job: Job, config: FinetuneConfig, targets: Output, generator: Model, discriminator: Model) -> Figures:
    """Trains the source generator adversarially on the target set."""
    snapshot = cache(Snapshot)  # the two are usually one pickle
    critic = snapshot(discriminator.path).discriminator(job.device)
    if config.fresh_discriminator:
        critic = _fresh(critic.config, config.seed, job.device)
    source = snapshot(generator.path).generator(job.device)
    pixels, cameras, _ = read_targets(job, targets, source.config.resolution)
    finetuner = Finetuner(config, source, critic, pixels, cameras, job.batch("finetune").size, job.team)
    figures = job.train(finetuner, config.steps, config.seed, partial(photograph, finetuner.average))
    if (loss := max(figures["generator"], figures["discriminator"])) > LARGEST_FINAL_LOSS:
        raise DivergedError(
            f"Training diverged: it ended with an adversarial loss of {loss:.3g}. Try a lower learning_rate."
        )
    inspect(job, finetuner.average, cameras[:SHOWN])
    save_network(finetuner.average, job.folder)
    save_network(critic, job.folder)
    return figures


def read_targets(job: Job, targets: Output, size: int) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
    """Bytes [N, 3, R, R], cameras [N, 25], and the row of each one's source."""
    pixels = torch.empty(targets.row_count, size, size, 3, dtype=torch.uint8).movedim(-1, 1)
    labels: list[Row] = []
    for rows in job.read(targets.files):
        pixels[len(labels) : len(labels) + len(rows)] = pixels_of(rows, size)
        labels += [row | {"image": None} for row in rows]
    if not job.team.rank and (narrow := narrow_poses(pstdev(row["yaw"] for row in labels))):
        log.warning("%s", narrow)
    cameras = torch.tensor([row["camera"] for row in labels])
    return pixels, cameras, [row["source_row" if "source_row" in row else "row"] for row in labels]


def _fresh(config: DiscriminatorConfig, seed: int, device: torch.device) -> Discriminator:
    with seeded(seed, "discriminator"):
        return place(Discriminator(config), device)


@torch.no_grad()
def photograph(generator: Generator) -> torch.Tensor:
    """One identity from a little to the side, and its depth with near as light: [2, 3, R, R]. It warns if flat."""
    camera = generator.config.rig.cameras(20).to(generator.device)
    rendering = generator(generator.styles(generator.latents([0])), camera)
    if (flat := float(flatness(rendering, camera))) > MOST_FLATNESS:
        log.warning("The shape is nearly flat or empty at this point of training (flatness %.2f).", flat)
    nearness = (generator.config.rig.radius - rendering.depth) * 2 / generator.config.volume.box
    depth = (nearness.clamp(-1, 1) + 1) * rendering.opacity - 1
    return torch.cat([rendering.image, resize(depth, rendering.image.shape[-1]).expand(-1, 3, -1, -1)])


@torch.no_grad()
def inspect(job: Job, generator: Generator, cameras: torch.Tensor) -> None:
    """Shows a few identities above their shapes. A generator that has gone blank or empty fails the stage."""
    pictures: list[Image] = []
    shapes = []
    for seed, camera in enumerate(cameras.split(1)):
        subject = Subject.of_seed(generator, seed)
        rendering = subject.view(camera)
        pictures += usable_pictures(rendering.image, "Training diverged: the generator")
        if rendering.opacity.mean() < LEAST_COVERAGE:
            raise DivergedError("Training diverged: the generator's volume is empty. Try a lower learning_rate.")
        shapes.append(next(subject.shapes(camera)))
    job.show(pictures, shapes)
