"""Checks a request and fetches its models, so that a mistake stops the run before any work."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from prefect.runtime import deployment

from podia.errors import InputError
from podia.flows.diagram import outline
from podia.flows.plan import Models, Plan
from podia.flows.recipe import Recipe
from podia.flows.request import Request
from podia.models.baselines.guided import GuidedConfig
from podia.models.baselines.nada import NadaConfig
from podia.models.devices import choose_device
from podia.models.diffusion.denoiser import Schedule
from podia.models.diffusion.folders import require_complete
from podia.models.diffusion.text import tokenize
from podia.models.files import Snapshot
from podia.models.fit.config import FitConfig
from podia.presets.models import DIFFUSION, blaming, fetch_model
from podia.storage import sources
from podia.storage.collections import Collection as Pictures
from podia.storage.store import Store, store_url
from podia.tasks.dataset import locate_pictures
from podia.tasks.job import SHOWN
from podia.tasks.references import Model, Output, Run

_FALLBACKS = {"discriminator": "source", "filter_clip": "clip", "perceptual": "features", "pose": "features"}
_OPTIONAL = ("second_clip", "judge")


def make_plan(
    request: Request, store: str = "", device: str | None = None, force: Sequence[str] = (), dry_run: bool = False
) -> Plan:
    recipe, texts, stages = request.recipe(), request.texts(), outline(request)
    if "synthesize" in stages and (count := recipe.translation[1].count) < len(texts):
        raise InputError(f"{recipe.translation[0]}.count is {count}, too few for {len(texts)} subclasses. Raise it.")
    caption = recipe.pairs.source.caption
    if isinstance(getattr(recipe, recipe.method, None), NadaConfig) and caption in texts:
        raise InputError(f"This method follows the direction from {caption!r} to the prompt, so they must differ.")
    chosen = choose_device(device) if dry_run else require_gpu(recipe.needs_gpu, device)
    _check_scale(recipe, chosen)
    if request.preview:
        recipe = request.changed({f"{recipe.translation[0]}.count": min(SHOWN, recipe.translation[1].count)}).recipe()
    run, pictures = make_run(store, chosen, dry_run), dict[str, Any]()
    if recipe.dataset:
        found = locate_pictures(recipe.dataset, Store(run.store))
        pictures = {"dataset": found, "finds_cameras": not _has_cameras(found)}
        stages = outline(request, **pictures)
    run = run.forcing(force, stages)
    run = run.model_copy(update={"id": request.id, "scale": recipe.scale, "batch": recipe.batch})
    roles = {role for used in stages.values() for role in used if role}
    models = resolve(recipe, roles, download=not dry_run)
    if not dry_run:
        check_models(recipe, models, [*texts, *([recipe.instance.text(texts)] if recipe.instance.pick else [])])
    return Plan(request=request, texts=texts, recipe=recipe, models=Models(**models), run=run, **pictures)


def make_run(store: str, device: torch.device, dry_run: bool) -> Run:
    where = Store(url := _locate_store(store))
    (where.require_readable if dry_run else where.require_writable)()
    return Run(store=url, device=str(device), dry_run=dry_run)


def require_gpu(needed: bool, device: str | None) -> torch.device:
    """The device to run on. A recipe that needs a GPU gets the CPU only by asking for it."""
    chosen = choose_device(device)
    if needed and chosen.type == "cpu" and device is None:
        raise InputError(
            "This preset needs a GPU, and none was found. Use --preset mini, or --device cpu to wait for weeks."
        )
    return chosen


def _has_cameras(pictures: Model | Output) -> bool:
    if isinstance(pictures, Model):
        return bool(Pictures(pictures.path).cameras)
    return bool(pictures.figures.get("cameras", True))


def _check_scale(recipe: Recipe, device: torch.device) -> None:
    scale, gpus = recipe.scale, torch.cuda.device_count() if device.index is None else 1
    if device.type == "cuda" and scale.ranks > gpus:
        raise InputError(f"scale.ranks is {scale.ranks}, but the device {device} has {gpus} GPUs.")
    if scale.scheduler and scale.workers == 1:
        raise InputError("scale.scheduler is set, so set scale.workers to the number of its workers to use.")
    if scale.workers > 1 and not find_spec("prefect_dask"):
        raise InputError("scale.workers needs Dask: pip install prefect-dask.")


def _locate_store(given: str) -> str:
    # A worker runs a flow in a temporary folder, and would delete a relative store along with it.
    url = given or os.environ.get("PODIA_STORE")
    if deployment.id and url and "://" not in url and not Path(url).expanduser().is_absolute():
        raise InputError(f"The store {url!r} is a relative path. A deployment needs an absolute path or a URL.")
    return store_url(url)


def resolve(recipe: Recipe, roles: Collection[str], download: bool = True) -> dict[str, Model | None]:
    locations = dict(recipe.models)
    taken = {role: role if locations[role] else _FALLBACKS.get(role, role) for role in roles}
    found: dict[str, Model] = {}
    # Pinned locations go last, so that a mistyped path is found before gigabytes are downloaded.
    for role in sorted({*taken.values()}, key=lambda role: (sources.pinned_digest(locations[role]) is not None, role)):
        if locations[role] or role not in _OPTIONAL:
            found[role] = fetch_model(role, locations[role], recipe.licences, download)
    return {role: found.get(actual) for role, actual in taken.items()}


def check_models(recipe: Recipe, models: Mapping[str, Model | None], texts: list[str]) -> None:
    paths = {role: model.path for role, model in models.items() if model}
    _check_generators(recipe, paths)
    _check_diffusion(recipe, {role: paths[role] for role in DIFFUSION if role in paths}, texts)


def _check_generators(recipe: Recipe, paths: Mapping[str, Path]) -> None:
    snapshot, sizes = cache(Snapshot), {}  # the source and its discriminator are usually one pickle
    for role in (role for role in ("source", "other") if role in paths):
        with blaming(f"models.{role}"):
            generator = snapshot(paths[role]).generator()
        sizes[role], direct = generator.config.resolution, getattr(recipe, recipe.method, None)
        if isinstance(direct, GuidedConfig) and not any(map(direct.trains.search, dict(generator.named_parameters()))):
            raise InputError(f"{recipe.method}.trains finds none of the generator's parameters.")
    if isinstance(recipe.finetune, FitConfig):
        if recipe.scale.ranks > recipe.finetune.batch:
            raise InputError(f"scale.ranks is {recipe.scale.ranks}, but finetune.batch only {recipe.finetune.batch}.")
        return
    if "discriminator" not in paths:
        return
    with blaming("models.discriminator"):
        discriminator = snapshot(paths["discriminator"]).discriminator().config
        if discriminator.resolution != sizes.get("source", discriminator.resolution):
            raise InputError(
                f"It judges {discriminator.resolution}-pixel images, but models.source makes {sizes['source']}-pixel "
                'ones. Set it to "" to use the discriminator that comes with the source.'
            )
    recipe.finetune.require_whole_groups(discriminator)
    if (ranks := recipe.scale.ranks) > (groups := max(1, recipe.finetune.batch // discriminator.group_size)):
        raise InputError(f"scale.ranks is {ranks}, but finetune.batch has only {groups} of the discriminator's groups.")


def _check_diffusion(recipe: Recipe, paths: Mapping[str, Path], texts: list[str]) -> None:
    schedules = []
    for role, path in paths.items():
        with blaming(f"models.{role}"):
            require_complete(path, takes_depth=role == "depth_guided")
            schedules.append(Schedule.load(path))
        tokenize(path, [*texts, *recipe.pairs.texts])
    if not all(torch.equal(schedules[0].alpha_bar, other.alpha_bar) for other in schedules):
        raise InputError(
            "models.general and models.depth_guided have different noise schedules, so one cannot follow the other."
        )
    name, translation = recipe.translation
    tables = {
        "pairs": recipe.pairs.sampling,
        name: translation.sampling,
        "datid3d.filter": recipe.datid3d.filter.sampling,
    }
    for name, sampling in tables.items() if schedules else ():
        with blaming(f"{name}.sampling"):
            sampling.timesteps(schedules[0])
