"""The small values that pass between stages. None of them holds a tensor."""

from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveInt

from podia.config import Config
from podia.storage.manifest import Figures, File, digest_of
from podia.storage.shards import shard_name, shard_ranges

PREVIEW = "preview.png"

Work = Literal["render", "depth", "diffusion", "finetune"]
_ON_CPU: dict[Work, int] = {"render": 1, "depth": 4, "diffusion": 2, "finetune": 4}
_ON_GPU: dict[Work, int] = {"render": 50, "depth": 25, "diffusion": 25, "finetune": 32}


class BatchSizes(Config):
    """The most rows that go through a model at once. They change memory and speed, never a result or a key.

    Those that are not set suit the device, and any is halved while a GPU's free memory is too little.
    """

    render: PositiveInt | None = None
    depth: PositiveInt | None = None
    diffusion: PositiveInt | None = None
    finetune: PositiveInt | None = None

    def of(self, work: Work, on_gpu: bool) -> int:
        return getattr(self, work) or (_ON_GPU if on_gpu else _ON_CPU)[work]


class Run(Config):
    """Where and how stages run. No key depends on it."""

    store: str
    device: str
    batch: BatchSizes = BatchSizes()
    force: tuple[str, ...] = ()
    dry_run: bool = False


class Input(Config):
    """Something that enters a stage's key by its digest."""

    licences: tuple[str, ...] = ()


class Model(Input):
    """An outside model, already on this machine."""

    path: Path
    digest: str


class Output(Input):
    """What a stage made."""

    name: str
    status: Literal["ran", "cached", "pending"]
    uri: str | None = None  # unknown until everything before it has run
    files: dict[str, File] = {}
    preview: File | None = None
    figures: Figures = {}
    seconds: float = 0.0

    @property
    def digest(self) -> str:
        return digest_of(self.files[name] for name in sorted(self.files))

    @property
    def row_count(self) -> int:
        return sum(file.rows or 0 for file in self.files.values())

    def first(self, count: int) -> Self:
        """Only the shards with the first `count` rows, so that rows added later do not make a reader stale."""
        return self.only(*shard_ranges(count))

    def only(self, *ranges: range) -> Self:
        names = {shard_name(rows) for rows in ranges}
        return self.model_copy(update={"files": {name: file for name, file in self.files.items() if name in names}})
