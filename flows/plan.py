"""Checks a request and fetches its models, so that a mistake stops the run before any work."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from prefect.runtime import deployment

from podia.config import Config
from podia.errors import InputError
from podia.flows.recipe import Recipe
from podia.flows.request import STAGES, Request
from podia.models.devices import choose_device
from podia.models.diffusion.denoiser import Schedule
from podia.models.diffusion.folders import DEPTH_GUIDED_PARTS, GENERAL_PARTS, require_complete
from podia.models.diffusion.text import tokenize
from podia.models.eg3d.files import Snapshot
from podia.storage import sources
from podia.storage.store import Store, store_url
from podia.tasks.job import SHOWN
from podia.tasks.references import Model, Run

_PARTS: Mapping[str, dict[str, bool]] = {"general": GENERAL_PARTS, "depth_guided": DEPTH_GUIDED_PARTS}


class Models(Config):
    source: Model
    other: Model
    discriminator: Model
    general: Model
    depth_guided: Model


class Plan(Config):
    request: Request
    texts: list[str]
    recipe: Recipe
    models: Models
    run: Run


def make_plan(
    request: Request, store: str = "", device: str | None = None, force: Sequence[str] = (), dry_run: bool = False
) -> Plan:
    recipe, texts = request.recipe(), request.texts()
    if recipe.synthesize.count < len(texts):
        raise InputError(
            f"synthesize.count is {recipe.synthesize.count}, too few for {len(texts)} subclasses. Raise it."
        )
    if unknown := [name for name in force if name not in STAGES]:
        raise InputError(f"There is no stage {unknown[0]!r} to force. Choose from: {', '.join(STAGES)}.")
    chosen = choose_device(device) if dry_run else require_gpu(recipe, device)
    _check_scale(recipe, chosen)
    if request.preview:
        few = recipe.synthesize.model_copy(update={"count": min(SHOWN, recipe.synthesize.count)})
        recipe = recipe.model_copy(update={"synthesize": few})
    store = _locate_store(store)
    if not dry_run:
        Store(store).require_writable()
    models = _resolve(recipe, download=not dry_run)
    if not dry_run:
        _check_generators(recipe, models)
        _check_diffusion(recipe, models, texts)
    run = Run(
        id=request.id,
        store=store,
        device=str(chosen),
        scale=recipe.scale,
        batch=recipe.batch,
        force=tuple(force),
        dry_run=dry_run,
    )
    return Plan(request=request, texts=texts, recipe=recipe, models=models, run=run)


def require_gpu(recipe: Recipe, device: str | None) -> torch.device:
    """The device to run on. A recipe that needs a GPU gets the CPU only by asking for it."""
    chosen = choose_device(device)
    if recipe.needs_gpu and chosen.type == "cpu" and device is None:
        raise InputError(
            "This preset needs a GPU, and none was found. Use --preset mini, or --device cpu to wait for weeks."
        )
    return chosen


def _check_scale(recipe: Recipe, device: torch.device) -> None:
    scale, gpus = recipe.scale, torch.cuda.device_count() if device.index is None else 1
    if device.type == "cuda" and scale.ranks > gpus:
        raise InputError(f"scale.ranks is {scale.ranks}, but the device {device} has {gpus} GPUs.")
    if scale.scheduler and scale.workers == 1:
        raise InputError("scale.scheduler is set, so set scale.workers to the number of its workers to use.")
    if scale.workers > 1 and not find_spec("prefect_dask"):
        raise InputError('scale.workers needs Dask. Install podia with its extra: pip install ".[dask]".')


def _locate_store(given: str) -> str:
    # A worker runs a flow in a temporary folder, and would delete a relative store along with it.
    url = given or os.environ.get("PODIA_STORE")
    if deployment.id and url and "://" not in url and not Path(url).expanduser().is_absolute():
        raise InputError(f"The store {url!r} is a relative path. A deployment needs an absolute path or a URL.")
    return store_url(url)


@contextmanager
def _blaming(setting: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{setting}: {error}") from error


def _resolve(recipe: Recipe, download: bool) -> Models:
    models: dict[str, Model] = {}
    # Pinned locations go last, so that a mistyped path is found before gigabytes are downloaded.
    for role, location in sorted(recipe.models, key=lambda entry: sources.pinned_digest(entry[1]) is not None):
        if role == "discriminator" and not location:
            continue
        pinned = sources.pinned_digest(location)
        with _blaming(f"models.{role}"):
            path = sources.fetch(location, _PARTS.get(role)) if download or not pinned else Path()
        licences = tuple(licence for mark, licence in recipe.licences.items() if mark in location.replace(os.sep, "/"))
        digest = pinned or sources.digest(path, _PARTS.get(role))
        models[role] = Model(
            path=path,
            digest=digest,
            location=location,
            parts=_PARTS.get(role),
            licences=licences or (f"models.{role}: not stated",),
        )
    return Models(**{"discriminator": models["source"]} | models)


def _check_generators(recipe: Recipe, models: Models) -> None:
    snapshot = cache(Snapshot)  # the source and its discriminator are usually one pickle
    with _blaming("models.source"):
        size = snapshot(models.source.path).generator().config.upsampler.output_resolution
    with _blaming("models.other"):
        snapshot(models.other.path).generator()
    with _blaming("models.discriminator"):
        discriminator = snapshot(models.discriminator.path).discriminator().config
        if discriminator.resolution != size:
            raise InputError(
                f"It judges {discriminator.resolution}-pixel images, but models.source makes {size}-pixel ones. "
                'Set it to "" to use the discriminator that comes with the source.'
            )
    recipe.finetune.require_whole_groups(discriminator)
    if (ranks := recipe.scale.ranks) > (groups := max(1, recipe.finetune.batch // discriminator.group_size)):
        raise InputError(f"scale.ranks is {ranks}, but finetune.batch has only {groups} of the discriminator's groups.")


def _check_diffusion(recipe: Recipe, models: Models, texts: list[str]) -> None:
    schedules = []
    for role, model in (("general", models.general), ("depth_guided", models.depth_guided)):
        with _blaming(f"models.{role}"):
            require_complete(model.path, takes_depth=role == "depth_guided")
            schedules.append(Schedule.load(model.path))
        tokenize(model.path, [*texts, *recipe.pairs.texts])
    if not torch.equal(schedules[0].alpha_bar, schedules[1].alpha_bar):
        raise InputError(
            "models.general and models.depth_guided have different noise schedules, so one cannot follow the other."
        )
    for name, sampling in (("pairs", recipe.pairs.sampling), ("synthesize", recipe.synthesize.sampling)):
        with _blaming(f"{name}.sampling"):
            sampling.timesteps(schedules[0])
