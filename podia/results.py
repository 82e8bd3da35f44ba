"""What every run gives back."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Literal

from pydantic import BaseModel

from podia.errors import PodiaError
from podia.places import Place, local_folder
from podia.storage.destination import Destination
from podia.storage.manifest import Figures, File
from podia.storage.store import Store
from podia.tasks.progress import log
from podia.tasks.references import Model, Output


class Stage(BaseModel):
    name: str
    status: Literal["ran", "cached", "pending"]
    uri: str | None
    seconds: float | None  # of a pending stage, an estimate if the store holds one like it
    figures: Figures


class Outcome(BaseModel):
    """Its places are in `out` if that was given, and otherwise in the store."""

    prompt: str
    run: str | None = None
    error: str | None = None  # only among several runs, where a failure raises nothing
    stages: list[Stage] = []
    preview: str | None = None
    licences: list[str] = []


def stages_of(outputs: Sequence[Output]) -> list[Stage]:
    return [Stage.model_validate(output, from_attributes=True) for output in outputs]


def destination(out: Place, result: str | None, overwrite: bool, store: str, inputs: Iterable[object]) -> Destination:
    """Checks `out` before any work. `result` is None for a preview, and the models among `inputs` must not change."""
    chosen = Destination(local_folder(out, make=False), result, overwrite)
    chosen.check(Store(store), [model.path for model in inputs if isinstance(model, Model) and model.digest])
    local_folder(out)
    return chosen


def deliver(files: Mapping[str, File], store: Store, out: Destination | None) -> dict[str, str]:
    """Copies files to `out`, if there is one. Says where each is, and where each of their folders is."""
    if out:
        out.receive(files, store)
    paths = {name: file.path for name, file in files.items()}
    paths |= {name.partition("/")[0]: str(PurePosixPath(path).parent) for name, path in paths.items() if "/" in name}
    return {name: str(out.folder / name) if out else store.uri(path) for name, path in paths.items()}


def message_of(error: Exception) -> str:
    """Logs a failure that is not to stop the runs after it."""
    message = str(error) if isinstance(error, PodiaError) else f"{type(error).__name__}: {error}"
    log.error("Failed: %s", message, exc_info=not isinstance(error, PodiaError))
    return message
