"""`podia.doctor`: whether a run could start here, in seconds and without downloading a model."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel

from podia import presets
from podia.errors import PodiaError
from podia.flows.planning import check_models, require_gpu
from podia.flows.recipe import Recipe
from podia.flows.server import require_users_server
from podia.models.kernels import lacking_for_kernels
from podia.places import Place
from podia.presets.models import PARTS, blaming, fetch_model
from podia.storage import sources
from podia.storage.store import Store, store_url


class Check(BaseModel):
    name: str
    ok: bool
    detail: str  # if it is not ok, the cause and the cure


def doctor(
    *,
    preset: str = "full",
    config: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    store: Place | None = None,
    device: str | None = None,
) -> list[Check]:
    """Checks the device, the store, the Prefect server and every model of a preset."""
    recipe = presets.validate(Recipe, presets.read_settings(preset, config, settings))
    checks: dict[str, Callable[[], str]] = {
        "device": partial(_device, recipe, device),
        "store": partial(_store, store),
        "prefect": lambda: (
            require_users_server() or "PREFECT_API_URL is not set, so each command starts its own server"
        ),
    }
    checks |= {
        f"models.{role}": partial(_model, recipe, role, location) for role, location in recipe.models if location
    }
    with ThreadPoolExecutor(len(checks)) as pool:  # most of them wait for a network
        return list(pool.map(_attempt, checks, checks.values()))


def _attempt(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name=name, ok=True, detail=check())
    except PodiaError as error:
        return Check(name=name, ok=False, detail=str(error).removeprefix(f"{name}: "))


def _device(recipe: Recipe, name: str | None) -> str:
    if (device := require_gpu(recipe.needs_gpu, name)).type != "cuda":
        return f"cpu, {torch.get_num_threads()} threads"
    free, lacking = torch.cuda.mem_get_info(device)[0] / 2**30, lacking_for_kernels(device)
    slower = f"; slower without {' and '.join(lacking)}" if lacking else ""
    return f"{torch.cuda.get_device_name(device)}, {free:.0f} GiB free{slower}"


def _store(given: Place | None) -> str:
    (store := Store(store_url(given))).require_writable()
    return f"{store.uri()} is writable"


def _model(recipe: Recipe, role: str, location: str) -> str:
    if sources.is_remote(location, PARTS.get(role)):
        with blaming(f"models.{role}"):
            return sources.availability(location, PARTS.get(role))
    model = fetch_model(role, location, {})
    check_models(recipe, {role: model}, [])
    return f"{model.name} is whole"
