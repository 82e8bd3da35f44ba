"""The small values that pass between stages. None of them holds a tensor."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt

from podia.config import Config
from podia.errors import InputError
from podia.storage import sources
from podia.storage.manifest import Figures, File, Manifest, digest_of
from podia.storage.shards import shard_name, shard_ranges
from podia.storage.store import Store

PREVIEW = "preview.png"  # and any further picture's name starts the same way

Work = Literal["render", "depth", "diffusion", "finetune", "cgnerf"]
_ON_CPU: dict[Work, int] = {"render": 1, "depth": 4, "diffusion": 2, "finetune": 4, "cgnerf": 2}
_ON_GPU: dict[Work, int] = {"render": 50, "depth": 25, "diffusion": 25, "finetune": 32, "cgnerf": 16}


class BatchSizes(Config):
    """The most rows that go through a model at once. They change memory and speed, never a result or a key.

    Those that are not set suit the device, and any is halved while a GPU's free memory is too little.
    """

    render: PositiveInt | None = None
    depth: PositiveInt | None = None
    diffusion: PositiveInt | None = None
    finetune: PositiveInt | None = None
    cgnerf: PositiveInt | None = None

    def of(self, work: Work, on_gpu: bool) -> int:
        return getattr(self, work) or (_ON_GPU if on_gpu else _ON_CPU)[work]


class Scale(Config):
    """How one stage spreads over devices. Like batch sizes, these change no key."""

    workers: Annotated[int, Field(ge=1, le=1024)] = 1
    """How many Dask workers share the shards of a stage that makes images."""
    scheduler: str = ""
    """The address of a Dask scheduler. By default the workers start on this machine."""
    ranks: Annotated[int, Field(ge=1, le=64)] = 1
    """How many of this machine's GPUs train together."""


class Run(Config):
    """Where and how stages run. No key depends on it."""

    id: str = ""
    store: str
    device: str
    scale: Scale = Scale()
    batch: BatchSizes = BatchSizes()
    force: tuple[str, ...] = ()
    dry_run: bool = False

    def forcing(self, force: Sequence[str], stages: Collection[str]) -> Self:
        if unknown := [name for name in force if name not in stages]:
            raise InputError(f"There is no stage {unknown[0]!r} to force. Choose from: {', '.join(stages)}.")
        return self.model_copy(update={"force": tuple(force)})


OUTLINE = Run(store="", device="")  # with this, a stage only gives its name and the models that it would read


class Input(Config):
    """Something that enters a stage's key by its digest."""

    licences: tuple[str, ...] = ()


class Model(Input):
    """An outside model, already on this machine."""

    path: Path
    digest: str
    location: str = Field("", repr=False)  # as the user gave it
    parts: dict[str, bool] | None = None

    @property
    def public(self) -> str:
        """Its location, fit to be saved."""
        return sources.from_anywhere(self.location)

    @property
    def name(self) -> str:
        """Enough of its location to know it by, with nothing private."""
        return "/".join(sources.without_secrets(self.location).partition("#")[0].rstrip("/").split("/")[-2:])

    def here(self) -> Self:
        """The same model on another machine."""
        if self.path.exists():
            return self
        path = sources.fetch(self.location, self.parts)
        if (sources.pinned_digest(self.location) or sources.digest(path, self.parts)) != self.digest:
            raise InputError(f"{path} on this worker is not the model that the run started with.")
        return self.model_copy(update={"path": path})


class Output(Input):
    """What a stage made."""

    name: str
    status: Literal["ran", "cached", "pending"]
    uri: str | None = None  # unknown until everything before it has run
    files: dict[str, File] = {}
    pictures: dict[str, File] = {}  # for people, so no later stage depends on them
    figures: Figures = {}
    seconds: float | None = None

    @classmethod
    def of(cls, store: Store, manifest: Manifest, status: Literal["ran", "cached"]) -> Self:
        pictures = {name: file for name, file in manifest.files.items() if name.startswith("preview")}
        return cls(
            name=manifest.spec.stage,
            status=status,
            uri=store.uri(manifest.spec.address),
            files={name: file for name, file in manifest.files.items() if name not in pictures},
            pictures=pictures,
            figures=manifest.figures,
            seconds=round(manifest.seconds, 1),
            licences=tuple(manifest.licences),
        )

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
