"""The folder that a result is copied to. It remembers which result it holds, so that two are never mixed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from podia.errors import InputError
from podia.storage.keys import sha256_of
from podia.storage.manifest import File, RelativePath
from podia.storage.store import Store
from podia.storage.whole import written_whole

CONTENTS = ".podia.json"
NETWORKS = ("generator", "discriminator", "cgnerf", "critic")


class Contents(BaseModel):
    result: str | None = None  # None for a preview, which any result may replace
    files: dict[RelativePath, str] = {}  # their digests


@dataclass(frozen=True)
class Destination:
    folder: Path
    result: str | None
    overwrite: bool

    def check(self, store: Store, inputs: Iterable[Path]) -> None:
        """Refuses, before any work, what can be told then. `inputs` are the models and pictures that the run reads."""
        if store.is_local and self.folder.is_relative_to(Path(store.root).resolve()):
            raise InputError(f"{self.folder} is inside the store. Choose another folder for the results.")
        for path in (path.resolve() for path in inputs):
            if self.folder.is_relative_to(path) or path in (self.folder / "generator", self.folder / "model"):
                raise InputError(f"Results in {self.folder} would change {path}, which this run reads. Choose another.")
        if not self.overwrite and self._contents().result not in (None, self.result):
            raise self._refusal("another result")

    def receive(self, files: Mapping[str, File], store: Store) -> None:
        """Nothing in the folder changes until every file has arrived and matched its digest."""
        held = self._contents()
        folders = {name.partition("/")[0] for name in files if "/" in name}
        networks = [f"{at}/{name}.{kind}" for at in folders for name in NETWORKS for kind in ("json", "safetensors")]
        names = [name for name in {*held.files, *files, *networks} if (self.folder / name).is_file()]
        found = {name: sha256_of(self.folder / name) for name in sorted(names)}
        ours = held.files if held.result in (None, self.result) else {}
        for name, digest in found.items():
            if not self.overwrite and digest not in (ours.get(name), name in files and files[name].sha256):
                raise self._refusal(f"a {name} that this run did not make")
        outdated = [name for name in found if name in networks or found[name] == held.files.get(name)]
        contents = Contents(result=self.result, files={name: file.sha256 for name, file in files.items()})
        with written_whole(self.folder) as partial:
            store.download(files, partial)
            (partial / CONTENTS).write_text(contents.model_dump_json(indent=1), encoding="utf-8")
        for path in (self.folder / name for name in outdated if name not in files):
            if path.parent.resolve() == path.parent:  # not through a link
                path.unlink(missing_ok=True)

    def _contents(self) -> Contents:
        try:
            return Contents.model_validate_json((self.folder / CONTENTS).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            return Contents()

    def _refusal(self, what: str) -> InputError:
        return InputError(f"{self.folder} holds {what}. Choose another folder, or replace it with --overwrite.")
