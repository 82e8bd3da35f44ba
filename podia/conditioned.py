"""`podia.train_cgnerf`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from podia import presets
from podia.adaptation import Stage, deliver
from podia.errors import InputError
from podia.flows import cgnerf
from podia.flows.planning import make_run, require_gpu
from podia.flows.runtime import run_flow
from podia.models.encoders import Clip, encoder_class
from podia.places import Place, local_folder
from podia.presets.models import fetch_model
from podia.storage.manifest import Figures
from podia.storage.store import Store
from podia.tasks.dataset import locate_pictures
from podia.tasks.references import PREVIEW


class CgNerfTraining(BaseModel):
    stages: list[Stage]
    model: str | None = None
    preview: str | None = None
    metrics: list[Figures] = []  # on the test set, for each kind of condition
    licences: list[str] = []


def train_cgnerf(
    data: Place,
    *,
    conditions: Sequence[str] = (),
    group: str | None = None,
    preset: str = "celeba-hq",
    config: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    store: Place | None = None,
    device: str | None = None,
    force: Sequence[str] = (),
    dry_run: bool = False,
    out: Place | None = None,
) -> CgNerfTraining:
    """Trains on a folder or zip of pictures, a dataset or a run's targets in the store, or "mini", the world."""
    chosen = {"conditions.kinds": list(dict.fromkeys(map(str.lower, conditions))), "dataset.group": group}
    overrides = {**(settings or {}), **{key: value for key, value in chosen.items() if value}}
    table = presets.read_settings(preset, Path(config) if config else None, overrides, presets.CGNERF)
    recipe = presets.validate(cgnerf.CgNerfRecipe, table)
    run = make_run(
        str(store or ""), require_gpu(recipe.needs_gpu and not dry_run, device), force, cgnerf.STAGES, dry_run
    )
    where, folder = Store(run.store), local_folder(out) if out and not dry_run else None
    pictures = None if data == "mini" and not Path(data).exists() else locate_pictures(str(data), where)
    models = {role: fetch_model(role, at, recipe.licences, not dry_run) if at else None for role, at in recipe.models}
    plan = cgnerf.CgNerfPlan(
        name=Path(data).name,
        recipe=recipe,
        run=run.model_copy(update={"batch": recipe.batch}),
        data=pictures,
        **models,
    )
    if "text" in recipe.conditions.kinds and not dry_run and encoder_class(plan.encoder.path) is not Clip:
        raise InputError("The text condition needs models.encoder to be a CLIP.")
    outputs = cgnerf.stages(plan) if dry_run else run_flow(cgnerf.train_cgnerf, plan)
    listed, (trained, measured) = [Stage.model_validate(x, from_attributes=True) for x in outputs], outputs[-2:]
    if measured.status == "pending":
        return CgNerfTraining(stages=listed)
    files = {f"model/{name}": file for name, file in trained.files.items() if name.startswith("cgnerf.")}
    places = deliver(files | {PREVIEW: measured.pictures[PREVIEW]}, where, folder)
    return CgNerfTraining(
        stages=listed,
        model=places["model/cgnerf.json"].removesuffix("cgnerf.json")[:-1],
        preview=places[PREVIEW],
        metrics=measured.figures["table"],
        licences=list(trained.licences),
    )
