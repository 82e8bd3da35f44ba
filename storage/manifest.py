"""What a store entry is made from, and the record of what it holds."""

from collections.abc import Iterable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict

from podia.storage.keys import key_of

FORMAT = 1
MANIFEST = "manifest.json"

Figures = dict[str, Any]


def _stays_inside(path: str) -> str:
    if PureWindowsPath(path).anchor or "\\" in path or ".." in PurePosixPath(path).parts:
        raise ValueError(f"{path!r} leaves its folder")
    return path


RelativePath = Annotated[str, AfterValidator(_stays_inside)]


class Spec(BaseModel):
    """Everything that decides an entry's content, and nothing that does not."""

    model_config = ConfigDict(frozen=True)

    stage: RelativePath
    version: int
    config: dict[str, Any]
    inputs: dict[str, str] = {}  # digests of upstream files and of outside models

    @property
    def address(self) -> str:
        return f"{self.stage}/{key_of(self.model_dump(mode='json'))}"


class File(BaseModel):
    model_config = ConfigDict(frozen=True)

    path: RelativePath  # from the store's root
    size: int
    sha256: str
    rows: int | None = None  # of a shard
    stamp: str | None = None  # of the file system's record of it, such as its time or ETag, when it was written


class Manifest(BaseModel):
    format: int = FORMAT
    spec: Spec
    files: dict[RelativePath, File]
    figures: Figures = {}
    seconds: float = 0.0
    licences: list[str] = []


def digest_of(files: Iterable[File]) -> str:
    """Stands for the content of these files in a later stage's key."""
    return key_of([file.sha256 for file in files])
