"""Trains every model of the mini preset from a seed."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from podia.errors import InputError
from podia.models.mini import clip, diffusion, generators, judge
from podia.models.mini.workshop import Workshop
from podia.models.seeding import seeded
from podia.models.training import Trainer, train
from podia.storage.checkpoints import StoredCheckpoints
from podia.storage.manifest import Spec
from podia.storage.store import Store
from podia.tasks.progress import log, progress


class Part(NamedTuple):
    build: Callable[[Workshop], None]
    last_file: str  # its presence shows that the part is finished
    needs: tuple[str, ...] = ()


PARTS = {
    "vae": Part(diffusion.build_vae, "diffusion/vae/diffusion_pytorch_model.safetensors"),
    "unet": Part(diffusion.build_unet, "diffusion/model_index.json", ("vae",)),
    "depth_network": Part(diffusion.build_depth_network, "depth-diffusion/depth_estimator/model.safetensors"),
    "depth_unet": Part(diffusion.build_depth_unet, "depth-diffusion/model_index.json", ("unet", "depth_network")),
    **{
        kind: Part(partial(generators.build_generator, kind=kind), f"{kind}/generator.json")
        for kind in generators.DOMAINS
    },
    "discriminator": Part(generators.build_discriminator, "discriminator/discriminator.json", generators.DOMAINS),
    "clip": Part(clip.build_clip, "clip/model.safetensors"),
    "judge": Part(judge.build_judge, "judge.safetensors"),
}


def rebuild(out: Path, scratch: Path, parts: Sequence[str] = (), seed: int = 0, effort: float = 1.0) -> None:
    """Builds those of `parts` (by default all) that `out` lacks, and what they need. A stopped run resumes."""
    if unknown := [name for name in parts if name not in PARTS]:
        raise InputError(f"There is no part {unknown[0]!r}. Choose from: {', '.join(PARTS)}.")
    if not effort > 0:
        raise InputError(f"The effort must be above 0, not {effort}.")
    for folder in (out, scratch):
        folder.mkdir(parents=True, exist_ok=True)
    for name in parts or PARTS:
        part = PARTS[name]
        if (out / part.last_file).exists():
            continue
        if part.needs:
            rebuild(out, scratch, part.needs, seed, effort)
        log.info("%s: running", name)
        spec = Spec(stage=name, version=1, config={"seed": seed, "effort": effort, "out": str(out.resolve())})
        checkpoints = StoredCheckpoints(Store(str(scratch)), spec)
        with seeded(seed, name):
            part.build(Workshop(out, scratch, seed, effort, partial(_train, name, seed, checkpoints)))
        checkpoints.clear()


def _train(name: str, seed: int, checkpoints: StoredCheckpoints, trainer: Trainer, steps: int) -> None:
    with progress(name, steps) as report:
        losses = train(trainer, steps, seed, checkpoints, report)["loss"]
    log.info("%s: finished with a loss of %.4f", name, fmean(losses[-100:]))
