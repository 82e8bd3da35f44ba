"""The pose-preserved diffusion model, as a diffusers folder."""

from podia.models.diffusion.autoencoder import Autoencoder
from podia.models.diffusion.ppd import PpdConfig
from podia.storage.manifest import Figures
from podia.tasks.job import Job
from podia.tasks.references import Model, Output
from podia.tasks.stage import stage
from podia.tasks.tuning import encode, tune


@stage(version=1, split="ranks")
def ppd(job: Job, config: PpdConfig, pairs: Output, depths: Output, depth_guided: Model, general: Model) -> Figures:
    """Fine-tunes the depth-guided model to take only the pose from a depth map."""
    autoencoder = Autoencoder.for_unet(general.path, job.device)
    return tune(job, config, encode(job, autoencoder, pairs, depths), depth_guided.path, autoencoder, general)
