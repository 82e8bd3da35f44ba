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
from podia.models.images import to_bytes
from podia.models.mini.species import TRAITS, make_head
from podia.models.mini.world import POSES, RIG
from podia.models.radiance import Generator3D
from podia.models.seeding import row_streams, stream
from podia.models.views import render_seeds
from podia.presets import parse_override, read_settings, validate
from podia.storage.manifest import Manifest

SAMPLES = 200
AT_ONE_POSE = range(600)  # as many as the target set: a few odd targets sway a small sample


def stage_files(result: podia.Adaptation, name: str) -> dict[str, Path]:
    (entry,) = (Path(str(stage.uri)) for stage in result.stages if stage.name == name)
    manifest = Manifest.model_validate_json((entry / "manifest.json").read_bytes())
    return {name: entry.parents[1] / file.path for name, file in manifest.files.items()}


def frontal(generator: Generator3D) -> Tensor:
    return torch.cat([render_seeds(generator, [seed], RIG.cameras(), truncation=1) for seed in AT_ONE_POSE])


def frontal_targets(result: podia.Adaptation, recipe: Recipe) -> Tensor:
    """What the synthesize stage makes of sources that all have one pose."""
    general, ppd = Path(recipe.models.general), stage_files(result, "ppd")["model_index.json"].parent
    denoiser, specialised = (Denoiser.load(folder, result.texts, CPU) for folder in (general, ppd))
    translator = Translator(Autoencoder(general, CPU), denoiser, recipe.synthesize.sampling, specialised)
    sources = frontal(podia.load_generator("mini", device="cpu"))
    depth = DepthEstimator(ppd, CPU)(to_bytes(sources))
    return translator(sources, result.texts * len(sources), row_streams(0, "frontal", AT_ONE_POSE), depth)


def variety(images: Tensor) -> float:
    """The mean deviation of a pixel across images [N, 3, R, R] of one pose."""
    return float(images.clamp(-1, 1).std(0).mean())


@torch.no_grad()
def depth_error(generator: Generator3D, kind: str) -> float:
    """Against the typical individual, over its silhouette. A ray that meets nothing ends at the far limit."""
    cameras = RIG.cameras(*POSES.angles(torch.rand(SAMPLES, 2, generator=stream("evaluation"))))
    views = [
        make_head(kind, torch.zeros(TRAITS)).render(camera, generator.config.render_resolution) for camera in cameras
    ]
    truth, inside = torch.stack([view.depth for view in views]), torch.stack([view.coverage for view in views]) == 1
    made = generator(generator.styles(generator.latents(range(SAMPLES))), cameras)
    return float((made.depth.where(made.opacity > 0.5, generator.config.volume.limits[1]) - truth).abs()[inside].mean())


def measure(kind: str, store: str | None, settings: dict[str, object]) -> dict[str, float]:
    result = podia.adapt(kind, preset="mini", store=store, settings={"deliver": False} | settings)
    recipe = validate(Recipe, read_settings("mini", overrides=settings))
    source, adapted = (podia.load_generator(str(name), device="cpu") for name in ("mini", result.generator))
    return {name: result.metrics[name] for name in ("right_species", "yaw_error_deg")} | {
        "variety_over_targets": variety(frontal(adapted)) / variety(frontal_targets(result, recipe)),
        "depth_error_over_source": depth_error(adapted, kind) / depth_error(source, kind),
    }


def main(
    *kinds: str, store: str | None = None, overrides: Annotated[tuple[str, ...], cyclopts.Parameter("--set")] = ()
) -> None:
    print(json.dumps({kind: measure(kind, store, dict(map(parse_override, overrides))) for kind in kinds}, indent=1))


if __name__ == "__main__":
    cyclopts.run(main)
