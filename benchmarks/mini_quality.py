"""Adapts mini to each kind of head and measures the result against the world's truth.

python benchmarks/mini_quality.py horse elephant [--store DIR] [--set key=value]...
"""

import json
from pathlib import Path
from typing import Annotated

import cyclopts
import torch
from torch import Tensor

import podia
from podia.flows.recipe import Recipe
from podia.models.depth import DepthEstimator
from podia.models.devices import CPU
from podia.models.diffusion.autoencoder import Autoencoder
from podia.models.diffusion.denoiser import Denoiser
from podia.models.diffusion.sampler import Translator
from podia.models.eg3d.generator import Generator
from podia.models.eg3d.views import render_seeds
from podia.models.images import from_bytes, stack_pictures, to_bytes
from podia.models.mini.evaluation import SAMPLES, depth_errors, likeness, sample_poses, variety
from podia.models.mini.judge import Judge
from podia.models.mini.world import RIG
from podia.models.seeding import row_streams
from podia.presets import FOLDER, parse_override, read_settings, validate
from podia.storage.manifest import Manifest
from podia.storage.shards import read_shard

AT_ONE_POSE = range(600)  # as many as the target set: a few odd targets sway a small sample


def stage_files(result: podia.Adaptation, name: str) -> dict[str, Path]:
    (entry,) = (Path(str(stage.uri)) for stage in result.stages if stage.name == name)
    manifest = Manifest.model_validate_json((entry / "manifest.json").read_bytes())
    return {name: entry.parents[1] / file.path for name, file in manifest.files.items()}


def frontal(generator: Generator) -> Tensor:
    return torch.cat([render_seeds(generator, [seed], RIG.cameras(), truncation=1) for seed in AT_ONE_POSE])


def frontal_targets(result: podia.Adaptation, recipe: Recipe) -> Tensor:
    """What the synthesize stage makes of sources that all have one pose."""
    general, ppd = Path(recipe.models.general), stage_files(result, "ppd")["model_index.json"].parent
    denoiser, specialised = (Denoiser.load(folder, result.texts, CPU) for folder in (general, ppd))
    translator = Translator(Autoencoder(general, CPU), denoiser, recipe.synthesize.sampling, specialised)
    sources = frontal(podia.load_generator("mini", device="cpu"))
    depth = DepthEstimator(ppd, CPU)(to_bytes(sources))
    return translator(sources, result.texts * len(sources), row_streams(0, "frontal", AT_ONE_POSE), depth)


def measure(kind: str, store: str | None, settings: dict[str, object]) -> dict[str, float]:
    result = podia.adapt(kind, preset="mini", store=store, settings=settings)
    recipe, judge = validate(Recipe, read_settings("mini", overrides=settings)), Judge.load(FOLDER / "mini")
    source, adapted = (podia.load_generator(str(name), device="cpu") for name in ("mini", result.generator))

    shards = [path for path in stage_files(result, "synthesize").values() if path.suffix == ".parquet"]
    rows = [row for path in shards for row in read_shard(path.read_bytes())]
    images, yaws = from_bytes(stack_pictures(row["image"] for row in rows)), torch.tensor([row["yaw"] for row in rows])
    targets = likeness(judge, images, yaws, kind)

    yaw, pitch = sample_poses()
    renders = likeness(judge, render_seeds(adapted, range(SAMPLES), RIG.cameras(yaw, pitch), truncation=1), yaw, kind)
    (error, solid_error), (source_error, source_solid_error) = depth_errors(adapted, kind), depth_errors(source, kind)
    return {
        "targets_right_species": targets.right_species,
        "targets_yaw_error_deg": targets.yaw_error,
        "right_species": renders.right_species,
        "yaw_error_deg": renders.yaw_error,
        "variety_over_targets": variety(frontal(adapted)) / variety(frontal_targets(result, recipe)),
        "depth_error_over_source": error / source_error,
        "solid_depth_error_over_source": solid_error / source_solid_error,
    }


def main(
    *kinds: str, store: str | None = None, overrides: Annotated[tuple[str, ...], cyclopts.Parameter("--set")] = ()
) -> None:
    print(json.dumps({kind: measure(kind, store, dict(map(parse_override, overrides))) for kind in kinds}, indent=1))


if __name__ == "__main__":
    cyclopts.run(main)
