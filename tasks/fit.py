"""The adapted generator, by the fast recipe."""

from functools import partial

from podia.models.encoders import load_encoder
from podia.models.files import Snapshot, save_network
from podia.models.fit.config import FitConfig
from podia.models.fit.trainer import Fitter
from podia.storage.manifest import Figures
from podia.tasks.finetune import inspect, photograph, read_targets
from podia.tasks.job import SHOWN, Job
from podia.tasks.references import Model, Output
from podia.tasks.render import identity_seeds
from podia.tasks.stage import stage


@stage(version=1, split="ranks")
def finetune(
    job: Job, config: FitConfig, source_seed: int, targets: Output, generator: Model, perceptual: Model | None
) -> Figures:
    """Fits the source generator to each target, under a latent that predicts its look."""
    source = Snapshot(generator.path).generator(job.device)
    pixels, cameras, source_rows = read_targets(job, targets, source.config.resolution)
    encoder = load_encoder(perceptual.path, job.device, config.perceptual_size) if perceptual else None
    seeds = identity_seeds(source_seed, "source", source_rows)
    fitter = Fitter(config, source, pixels, cameras, seeds, encoder, job.batch("finetune").size, job.team)
    figures = job.train(fitter, config.steps, config.seed, partial(photograph, fitter.ema))
    adapted = fitter.result()
    inspect(job, adapted, cameras[:SHOWN])
    save_network(adapted, job.folder)
    return figures
