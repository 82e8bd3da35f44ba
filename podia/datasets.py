"""Datasets in and out, in EG3D's layout."""

from pathlib import Path

from podia.errors import InputError
from podia.flows.dataset import import_pictures
from podia.flows.planning import make_run
from podia.flows.runtime import run_flow
from podia.models.devices import CPU
from podia.places import Place, local_folder
from podia.results import Stage, stages_of
from podia.storage.collections import write_collection
from podia.storage.shards import read_shard
from podia.storage.store import Store, readable_store
from podia.tasks.dataset import locate_pictures
from podia.tasks.references import Model


def import_dataset(source: Place, *, store: Place | None = None, dry_run: bool = False) -> Stage:
    """Copies a folder or zip of pictures into the store. Its `uri` serves wherever a dataset is asked for."""
    run = make_run(str(store or ""), CPU, dry_run)
    if not isinstance(pictures := locate_pictures(str(source), Store(run.store)), Model):
        raise InputError(f"{source} is in the store already.")
    return stages_of(import_pictures.fn(run, pictures) if dry_run else run_flow(import_pictures, run, pictures))[0]


def export_dataset(dataset: str, out: Place, *, store: Place | None = None) -> Path:
    """Writes a dataset, or a run's target set, as a new folder or .zip. A run is named by its id or its prompt."""
    where = readable_store(store)
    if isinstance(found := locate_pictures(str(dataset), where), Model):
        raise InputError(f"{dataset} is a file or folder here. Name a dataset in the store by its URI or its run's id.")
    path = local_folder(out, make=False)
    rows = (row for name in sorted(found.files) for row in read_shard(where.read(found.files[name])))
    write_collection(rows, local_folder(path.parent) / path.name)
    return path
