"""Stage 4: the pose-preserved diffusion model, as a diffusers folder."""

from collections.abc import Iterator
from itertools import chain

import torch
from PIL.Image import Image

from podia.models.depth import depth_condition, depth_from_pictures
from podia.models.diffusion.autoencoder import Autoencoder, row_noise
from podia.models.diffusion.denoiser import Denoiser
from podia.models.diffusion.folders import DEPTH_GUIDED_PARTS, copy_parts, save_half, write_index
from podia.models.diffusion.ppd import EncodedPairs, PpdConfig, ppd_trainer
from podia.models.diffusion.sampler import SamplingConfig, Translator
from podia.models.images import to_pictures, usable_pictures
from podia.models.seeding import row_streams, stream
from podia.storage.manifest import Figures
from podia.tasks.job import SHOWN, Job
from podia.tasks.references import Model, Output
from podia.tasks.stage import stage

QUICK_SAMPLING = SamplingConfig(steps=4, return_step=1000, guidance=1)


@stage(version=1, split="ranks")
def ppd(job: Job, config: PpdConfig, pairs: Output, depths: Output, depth_guided: Model, general: Model) -> Figures:
    """Fine-tunes the depth-guided model to take only the pose from a depth map."""
    autoencoder = Autoencoder.for_unet(general.path, job.device)
    encoded = _encode(job, autoencoder, pairs, depths)
    denoiser = Denoiser.load(depth_guided.path, encoded.texts, job.device, for_training=True)
    figures = job.train(ppd_trainer(denoiser, encoded, config, job.team), config.steps(len(encoded.texts)), config.seed)
    denoiser.unet.zero_grad()  # frees as much memory as the weights take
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
    batch = job.batch("diffusion")
    with job.progress("ppd (encoding)", pairs.row_count) as report:
        for rows in job.read(pairs.files):
            report(len(texts))
            encoded = batch.over(len(rows), lambda part, rows=rows: autoencoder.encode(job.images(rows[part])))  # type: ignore[misc]
            latents.append(torch.cat(list(encoded)).cpu())
            texts += [row["text"] for row in rows]
            sources += [row["row"] for row in rows]
    maps = (depth_from_pictures([row["depth"] for row in rows]) for rows in job.read(depths.files))
    conditions = [depth_condition(shard, latents[0].shape[-1]) for shard in maps]
    return EncodedPairs(torch.cat(latents), texts, torch.tensor(sources), torch.cat(conditions))


@torch.no_grad()
def _show(job: Job, translator: Translator, pairs: EncodedPairs) -> None:
    """Depth maps above what the model makes of them from noise."""
    rows = torch.randperm(len(pairs.texts), generator=stream("preview"))[:SHOWN]

    def sample(part: slice) -> Iterator[Image]:
        noise = row_noise(pairs.latents[rows[part]], row_streams(0, "preview", rows[part].tolist())).to(job.device)
        depth = pairs.depths[pairs.sources[rows[part]]].to(job.device)
        latents = translator.sample(torch.zeros_like(noise), noise, [pairs.texts[row] for row in rows[part]], depth)
        return usable_pictures(translator.autoencoder.decode(latents), "The trained model")

    samples = chain(*job.batch("diffusion").over(len(rows), sample))
    job.show(to_pictures(pairs.depths[pairs.sources[rows]].expand(-1, 3, -1, -1)), samples)
