"""The latest checkpoint of a stage that is still training."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from podia.storage.manifest import Spec
from podia.storage.store import Store, scratch_folder

T = TypeVar("T")
_NAME = "checkpoint.safetensors"


class StoredCheckpoints:
    def __init__(self, store: Store, spec: Spec) -> None:
        self.store = store
        self.spec = spec.model_copy(update={"stage": f"{spec.stage}/checkpoints"})

    def load(self, read: Callable[[Path], T]) -> T | None:
        if not (manifest := self.store.find(self.spec)):
            return None
        with self.store.local_copy(manifest.files) as folder:
            return read(folder / _NAME)

    def save(self, write: Callable[[Path], None]) -> None:
        """The previous checkpoint goes only once the new one counts."""
        previous = self.store.manifest(self.spec.address)
        with scratch_folder() as folder:
            write(folder / _NAME)
            latest = self.store.save(self.spec, folder, replace=True)
        for file in previous.files.values() if previous else ():
            if file not in latest.files.values() and file.path.startswith(f"{self.spec.address}/"):
                self.store.remove(file.path)

    def clear(self) -> None:
        self.store.remove(self.spec.address)
