"""What the stages that tune a diffusion model share."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch
from PIL.Image import Image

from podia.models.depth import depth_condition, depth_from_pictures
from podia.models.diffusion.autoencoder import Autoencoder, row_noise
from podia.models.diffusion.denoiser import Denoiser
from podia.models.diffusion.folders import DENOISER_PARTS, DEPTH_GUIDED_PARTS, copy_parts, save_half, write_index
from podia.models.diffusion.ppd import EncodedPairs, PpdConfig, ppd_trainer
from podia.models.diffusion.sampler import SamplingConfig, Translator
from podia.models.images import to_pictures, usable_pictures
from podia.models.seeding import row_streams, stream
from podia.storage.manifest import Figures
from podia.tasks.job import SHOWN, Job
from podia.tasks.references import Model, Output

QUICK_SAMPLING = SamplingConfig(steps=4, return_step=1000, guidance=1)


def encode(job: Job, autoencoder: Autoencoder, pictures: Output, depths: Output | None, text: str = "") -> EncodedPairs:
    """Each picture with its source's depth, if there are depths, and with `text` if it has none of its own."""
    latents: list[torch.Tensor] = []
    texts: list[str] = []
    sources: list[int] = []
    batch = job.batch("diffusion")
    with job.progress(f"{job.spec.stage} (encoding)", pictures.row_count) as report:
        for rows in job.read(pictures.files):
            report(len(texts))
            encoded = batch.over(len(rows), lambda part, rows=rows: autoencoder.encode(job.images(rows[part])))  # type: ignore[misc]
            latents.append(torch.cat(list(encoded)).cpu())
            texts += [row.get("text", text) for row in rows]
            sources += [row["row"] for row in rows]
    size = latents[0].shape[-1]
    maps = (depth_from_pictures([row["depth"] for row in rows]) for rows in job.read(depths.files if depths else {}))
    conditions = [depth_condition(shard, size) for shard in maps] or [torch.zeros(len(texts), 1, size, size)]
    return EncodedPairs(torch.cat(latents), texts, torch.tensor(sources), torch.cat(conditions))


def tune(
    job: Job, config: PpdConfig, pairs: EncodedPairs, model: Path, autoencoder: Autoencoder, general: Model
) -> Figures:
    """Trains the UNet in the folder `model`, and leaves a whole diffusers folder as the stage's files."""
    denoiser = Denoiser.load(model, pairs.texts, job.device, for_training=True)
    figures = job.train(ppd_trainer(denoiser, pairs, config, job.team), config.steps(len(pairs.texts)), config.seed)
    denoiser.unet.zero_grad()  # frees as much memory as the weights take
    _show(job, Translator(autoencoder, denoiser, QUICK_SAMPLING), pairs)
    save_half(denoiser.unet, job.folder / "unet")
    copy_parts(model, (DEPTH_GUIDED_PARTS if denoiser.takes_depth else DENOISER_PARTS).keys() - {"unet"}, job.folder)
    copy_parts(general.path, ["vae"], job.folder)
    write_index(job.folder)
    return figures | {"pairs": len(pairs.texts)}


@torch.no_grad()
def _show(job: Job, translator: Translator, pairs: EncodedPairs) -> None:
    """What the model makes from noise, below its depth maps if it takes any."""
    rows = torch.randperm(len(pairs.texts), generator=stream("preview"))[:SHOWN]

    def sample(part: slice) -> Iterator[Image]:
        noise = row_noise(pairs.latents[rows[part]], row_streams(0, "preview", rows[part].tolist())).to(job.device)
        depth = pairs.depths[pairs.sources[rows[part]]].to(job.device)
        latents = translator.sample(torch.zeros_like(noise), noise, [pairs.texts[row] for row in rows[part]], depth)
        return usable_pictures(translator.autoencoder.decode(latents), "The trained model")

    samples = chain(*job.batch("diffusion").over(len(rows), sample))
    maps = to_pictures(pairs.depths[pairs.sources[rows]].expand(-1, 3, -1, -1))
    job.show(*([maps] if translator.general.takes_depth else []), samples)
