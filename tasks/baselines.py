"""The baselines that need no target set: each tunes the generator on a frozen CLIP's or diffusion model's opinion."""

from functools import partial

from podia.models.baselines.fusion import FusionConfig, diffusion_guidance
from podia.models.baselines.guided import Guidance, GuidedConfig, GuidedTuner
from podia.models.baselines.nada import NadaConfig, clip_guidance
from podia.models.cameras import PoseRange
from podia.models.diffusion.autoencoder import Autoencoder
from podia.models.diffusion.denoiser import Denoiser
from podia.models.encoders import Clip, load_encoder
from podia.models.files import Snapshot, save_network
from podia.storage.manifest import Figures
from podia.tasks.finetune import inspect, photograph
from podia.tasks.job import SHOWN, Job
from podia.tasks.references import Model
from podia.tasks.stage import stage


@stage(version=1)
def nada(
    job: Job,
    config: NadaConfig,
    poses: PoseRange,
    caption: str,
    texts: list[str],
    generator: Model,
    clip: Model,
    second_clip: Model | None = None,
) -> Figures:
    """Moves each image in CLIP's space the way that the texts lie from the source's caption."""
    clips = [Clip(model.path, job.device) for model in (clip, second_clip) if model]
    return _tune(job, config, poses, texts, generator, clip_guidance(config, clips, caption, texts), clips[0])


hyperdomainnet = nada.named("hyperdomainnet")


@stage(version=1)
def styleganfusion(
    job: Job,
    config: FusionConfig,
    poses: PoseRange,
    texts: list[str],
    generator: Model,
    general: Model,
    perceptual: Model,
    clip: Model,
) -> Figures:
    """Distils the diffusion model's score into the generator."""
    autoencoder = Autoencoder.for_unet(general.path, job.device, lean=False)
    denoiser, encoder = Denoiser.load(general.path, texts, job.device), load_encoder(perceptual.path, job.device)
    guidance = diffusion_guidance(config, autoencoder, denoiser, encoder, texts)
    return _tune(job, config, poses, texts, generator, guidance, Clip(clip.path, job.device))


def _tune(
    job: Job, config: GuidedConfig, poses: PoseRange, texts: list[str], generator: Model, guidance: Guidance, clip: Clip
) -> Figures:
    tuner = GuidedTuner(config, Snapshot(generator.path).generator(job.device), poses, guidance, clip, texts)
    figures = job.train(tuner, config.steps, config.seed, partial(photograph, tuner.generator))
    best = tuner.best.generator
    inspect(job, best, best.config.rig.cameras(*poses.orbit(SHOWN)))
    save_network(best, job.folder)
    return figures | {"kept_step": int(tuner.best.steps)}
