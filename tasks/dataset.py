"""A user's own pictures, as a dataset in the store."""

from collections.abc import Iterator
from pathlib import Path

import torch
from PIL.Image import Image
from pydantic import PositiveInt

from podia.config import Config
from podia.errors import InputError
from podia.models.cameras import angles_of, require_camera
from podia.storage import photos
from podia.storage.background import in_threads
from podia.storage.collections import Collection
from podia.storage.manifest import MANIFEST, Figures
from podia.storage.runs import records
from podia.storage.shards import Row
from podia.storage.store import Store
from podia.tasks.job import Job
from podia.tasks.progress import log
from podia.tasks.references import Model, Output
from podia.tasks.stage import stage

NAMED_IN_A_MESSAGE = 3
# A run's target set is its first of these.
WITH_PICTURES = ("cameras", "dataset", "filter", "synthesize", "candidates", "render", "world")


class DatasetConfig(Config):
    largest: PositiveInt = 1024
    """Larger pictures are scaled down to this, and all are cropped to their middle square."""
    group: str = ""
    """A column of metadata.csv, or "folder"."""
    skip_unreadable: bool = False


@stage(version=1)
def dataset(job: Job, config: DatasetConfig, pictures: Model) -> Figures:
    """Reads a folder or zip of pictures, with their cameras and captions if they have any."""
    collection = Collection(pictures.path)
    cameras, details = collection.cameras, collection.details(config.group)
    for name, camera in cameras.items():
        require_camera(camera, f"The label of {name!r}")

    def photo(name: str) -> Image:
        whole = collection.photo(name)
        if cameras and whole.width != whole.height:
            raise InputError(f"{name!r} is {whole.width} by {whole.height}, but one with a camera must be square.")
        return photos.square(whole, min(*whole.size, config.largest))

    def fault(name: str) -> str | None:
        try:
            photo(name)
        except InputError as error:
            return str(error)
        return None

    faults = dict(zip(collection.pictures, in_threads(fault, collection.pictures), strict=True))
    names, unreadable = [name for name in faults if not faults[name]], list(filter(None, faults.values()))
    if unreadable and not (config.skip_unreadable and names):
        raise InputError(
            f"Pictures that cannot be used: {len(unreadable)}. {' '.join(unreadable[:NAMED_IN_A_MESSAGE])}"
        )
    for problem in unreadable:
        log.warning("Left out: %s", problem)

    def make(ids: range) -> Iterator[Row]:
        for name in names[ids.start : ids.stop]:
            yield {"image": photo(name)} | details[name] | (_pose(cameras[name]) if cameras else {})

    job.make_rows(len(names), "depth", make)
    job.show(job.first_pictures(job.shards))
    captioned = sum(bool(details[name]["text"]) for name in names)
    return {
        "images": len(names),
        "cameras": len(names) if cameras else 0,
        "captions": captioned,
        "left_out": unreadable,
    }


def _pose(camera: list[float]) -> Row:
    ((yaw, pitch),) = angles_of(torch.tensor([camera])).tolist()
    return {"yaw": yaw, "pitch": pitch, "camera": camera}


def locate_pictures(location: str, store: Store) -> Model | Output:
    """A folder or zip for the stage to read, or a dataset in the store: by its URI, or by its run's id or prompt."""
    path, inside = Path(location).expanduser(), f"{store.uri()}/"
    if path.exists() and not (path / MANIFEST).is_file():
        return Model(path=path.resolve(), digest=Collection(path).digest, licences=("the dataset: not stated",))
    uri = str(path.resolve()) if path.exists() else location.rstrip("/")
    places = {uri.removeprefix(inside): uri} if uri.startswith(inside) else _target_sets(location, store)
    manifests = {at: found for at in places if at.startswith(WITH_PICTURES) and (found := store.manifest(at))}
    if len(manifests) > 1:
        runs = ", ".join(places[at] for at in manifests)
        raise InputError(f"Several runs of {location!r} have target sets: {runs}. Give one's id; see `podia runs`.")
    if not manifests:
        raise InputError(f"{location!r} is no folder or zip, and no dataset or run in the store {store.uri()}.")
    return Output.of(store, manifests.popitem()[1], "cached")


def _target_sets(name: str, store: Store) -> dict[str, str]:
    """Their addresses, and a run of each. A prompt's own targets go before pictures that were imported for it."""
    runs = [run for run in records(store) if run.flow == "adapt" and name in (run.id, run.prompt)]
    runs = [run for run in runs if name == run.id or not run.request["preview"]]
    runs = [run for run in runs if "dataset" not in run.options] or runs
    addresses = (next((run.stages[stage] for stage in WITH_PICTURES if stage in run.stages), None) for run in runs)
    return {address: f"{run.id} ({run.method})" for address, run in zip(addresses, runs, strict=True) if address}
