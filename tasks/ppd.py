"""Stage 4: the pose-preserved diffusion model, as a diffusers folder."""

import torch

from podia.models.depth import depth_condition, depth_from_pictures
from podia.models.diffusion.autoencoder import Autoencoder, row_noise
from podia.models.diffusion.denoiser import Denoiser
from podia.models.diffusion.folders import DEPTH_GUIDED_PARTS, copy_parts, save_half, write_index
from podia.models.diffusion.ppd import EncodedPairs, PpdConfig, ppd_trainer
from podia.models.diffusion.sampler import SamplingConfig, Translator
from podia.models.images import from_bytes, require_usable, stack_pictures, to_pictures
from podia.models.seeding import row_streams, stream
from podia.storage.manifest import Figures
from podia.tasks.job import SHOWN, Job
from podia.tasks.progress import progress
from podia.tasks.references import Model, Output
from podia.tasks.stage import stage

QUICK_SAMPLING = SamplingConfig(steps=4, return_step=1000, guidance=1)


@stage(version=1)
def ppd(job: Job, config: PpdConfig, pairs: Output, depths: Output, depth_guided: Model, general: Model) -> Figures:
    """Fine-tunes the depth-guided model to take only the pose from a depth map."""
    autoencoder = Autoencoder.for_unet(general.path, job.device)
    encoded = _encode(job, autoencoder, pairs, depths)
    denoiser = Denoiser.load(depth_guided.path, encoded.texts, job.device)
    figures = job.train(ppd_trainer(denoiser, encoded, config), config.steps(len(encoded.texts)), config.seed)
    _show(job, Translator(autoencoder, denoiser, QUICK_SAMPLING), encoded)
    save_half(denoiser.unet, job.folder / "unet")
    copy_parts(depth_guided.path, DEPTH_GUIDED_PARTS.keys() - {"unet"}, job.folder)
    copy_parts(general.path, ["vae"], job.folder)
    write_index(job.folder)
    return figures | {"pairs": len(encoded.texts)}


def _encode(job: Job, autoencoder: Autoencoder, pairs: Output, depths: Output) -> EncodedPairs:
    latents: list[torch.Tensor] = []
    texts: list[str] = []
    sources: list[int] = []
    with progress("ppd (encoding)", pairs.row_count) as report:
        for name, shard in sorted(pairs.files.items()):
            report(len(texts))
            rows = list(job.rows({name: shard}))
            pixels = stack_pictures(row["image"] for row in rows)
            latents += [autoencoder.encode(from_bytes(batch)).cpu() for batch in pixels.split(job.batch.diffusion)]
            texts += [row["text"] for row in rows]
            sources += [row["row"] for row in rows]
    size = latents[0].shape[-1]
    conditions = [depth_condition(depth_from_pictures([row["depth"]]), size) for row in job.rows(depths.files)]
    return EncodedPairs(torch.cat(latents), texts, torch.tensor(sources), torch.cat(conditions))


@torch.no_grad()
def _show(job: Job, translator: Translator, pairs: EncodedPairs) -> None:
    """Depth maps above what the model makes of them from noise."""
    rows = torch.randperm(len(pairs.texts), generator=stream("preview"))[:SHOWN]
    samples = []
    for part in rows.split(job.batch.diffusion):
        noise = row_noise(pairs.latents[part], row_streams(0, "preview", part.tolist())).to(job.device)
        depth = pairs.depths[pairs.sources[part]].to(job.device)
        latents = translator.sample(torch.zeros_like(noise), noise, [pairs.texts[row] for row in part], depth)
        samples += to_pictures(require_usable(translator.autoencoder.decode(latents), "The trained model"))
    job.show(to_pictures(pairs.depths[pairs.sources[rows]].expand(-1, 3, -1, -1)), samples)
