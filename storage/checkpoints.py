"""The latest checkpoint of a stage that is still training."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from podia.storage.manifest import Spec
from podia.storage.store import Store, scratch_folder

T = TypeVar("T")
_NAME = "checkpoint.safetensors"


class StoredCheckpoints:
    def __init__(
        self, store: Store, spec: Spec, start: Callable[..., None] = operator.call, saves: bool = True
    ) -> None:
        """`start` runs each upload, and may do so in the background."""
        self.store, self.start, self.saves = store, start, saves
        self.spec = spec.model_copy(update={"stage": f"{spec.stage}/checkpoints"})

    def load(self, read: Callable[[Path], T]) -> T | None:
        if not (manifest := self.store.find(self.spec)):
            return None
        with self.store.local_copy(manifest.files) as folder:
            return read(folder / _NAME)

    def save(self, write: Callable[[Path], None]) -> None:
        if not self.saves:
            return
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(scratch_folder())
            write(folder / _NAME)
            self.start(self._publish, folder, cleanup.pop_all())

    def _publish(self, folder: Path, cleanup: ExitStack) -> None:
        """The previous checkpoint goes only once the new one counts."""
        with cleanup:
            previous = self.store.manifest(self.spec.address)
            latest = self.store.save(self.spec, folder, replace=True).files[_NAME]
        for file in previous.files.values() if previous else ():
            if file.path != latest.path and file.path.startswith(f"{self.spec.address}/"):
                self.store.remove(file.path)

    def clear(self) -> None:
        self.store.remove(self.spec.address)
