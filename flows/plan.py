"""Checks a request and fetches its models, so that a mistake stops the run before any work."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from prefect.runtime import deployment

from podia.config import Config
from podia.errors import InputError
from podia.flows.recipe import Recipe
from podia.models.devices import choose_device
from podia.models.diffusion.denoiser import Schedule
from podia.models.diffusion.folders import DEPTH_GUIDED_PARTS, GENERAL_PARTS, require_complete
from podia.models.diffusion.text import tokenize
from podia.models.eg3d.files import Snapshot
from podia.storage import sources
from podia.storage.store import Store
from podia.tasks.job import SHOWN
from podia.tasks.references import Model, Run

STAGES = ("render", "depth", "pairs", "ppd", "synthesize", "finetune", "export")
_PARTS: Mapping[str, Mapping[str, bool]] = {"general": GENERAL_PARTS, "depth_guided": DEPTH_GUIDED_PARTS}


class Models(Config):
    source: Model
    other: Model
    discriminator: Model
    general: Model
    depth_guided: Model


class Plan(Config):
    prompt: str
    texts: list[str]
    preview: bool
    recipe: Recipe
    models: Models
    run: Run


def make_plan(
    recipe: Recipe,
    prompt: str,
    subclasses: Sequence[str] = (),
    debias: bool = False,
    preview: bool = False,
    store: str | None = None,
    device: str | None = None,
    force: Sequence[str] = (),
    dry_run: bool = False,
) -> Plan:
    texts = recipe.prompts.texts(prompt, subclasses, debias)
    if recipe.synthesize.count < len(texts):
        raise InputError(
            f"synthesize.count is {recipe.synthesize.count}, too few for {len(texts)} subclasses. Raise it."
        )
    if unknown := [name for name in force if name not in STAGES]:
        raise InputError(f"There is no stage {unknown[0]!r} to force. Choose from: {', '.join(STAGES)}.")
    chosen = choose_device(device) if dry_run else require_gpu(recipe, device)
    if preview:
        few = recipe.synthesize.model_copy(update={"count": min(SHOWN, recipe.synthesize.count)})
        recipe = recipe.model_copy(update={"synthesize": few})
    store = _locate_store(store)
    if not dry_run:
        Store(store).require_writable()
    models = _resolve(recipe, download=not dry_run)
    if not dry_run:
        _check_generators(recipe, models)
        _check_diffusion(recipe, models, texts)
    run = Run(store=store, device=str(chosen), batch=recipe.batch, force=tuple(force), dry_run=dry_run)
    return Plan(prompt=prompt, texts=texts, preview=preview, recipe=recipe, models=models, run=run)


def require_gpu(recipe: Recipe, device: str | None) -> torch.device:
    """The device to run on. A recipe that needs a GPU gets the CPU only by asking for it."""
    chosen = choose_device(device)
    if recipe.needs_gpu and chosen.type == "cpu" and device is None:
        raise InputError(
            "This preset needs a GPU, and none was found. Use --preset mini, or --device cpu to wait for weeks."
        )
    return chosen


def _locate_store(given: str | None) -> str:
    """A URL or an absolute path."""
    url = given or os.environ.get("PODIA_STORE") or str(sources.home() / "store")
    # A worker runs a flow in a temporary folder, and would delete a relative store along with it.
    if deployment.id and "://" not in url and not Path(url).expanduser().is_absolute():
        raise InputError(f"The store {url!r} is a relative path. A deployment needs an absolute path or a URL.")
    store = Store(url)
    return store.uri() if store.is_local else url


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
        models[role] = Model(path=path, digest=digest, licences=licences or (f"models.{role}: not stated",))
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
