"""What a stage works with while it runs: its rows, its files and its training."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image

from podia.models.album import Album
from podia.models.curves import draw_curves
from podia.models.devices import Batch, upload
from podia.models.images import contact_sheet, from_bytes, stack_pictures, to_pictures
from podia.models.team import ALONE, Team
from podia.models.training import Trainer, train
from podia.storage.background import Background, read_ahead
from podia.storage.checkpoints import StoredCheckpoints
from podia.storage.manifest import Figures, File, Manifest, Spec
from podia.storage.photos import square
from podia.storage.shards import Row, read_shard, shard_name, shard_ranges, write_shard
from podia.storage.store import Store, scratch_folder
from podia.tasks.interrupts import deferred_signals
from podia.tasks.progress import log, progress
from podia.tasks.references import PREVIEW, BatchSizes, Model, Output, Work

SHOWN = 8  # pictures in a row of a preview
TILE = 128
SHARD_WRITERS = 3  # a GPU renders a shard in less time than it takes to encode, hash and store one

# Takes row ids, and then those rows of each dataset that it reads. What it returns is read in the background.
RowMaker = Callable[..., Iterable[Row]]


@dataclass
class Job:
    store: Store
    spec: Spec
    device: torch.device
    sizes: BatchSizes
    forced: bool
    folder: Path  # what is written here becomes the stage's files
    shards: dict[str, File] = field(default_factory=dict)
    team: Team = ALONE
    observe: Callable[[str, float], None] = lambda label, share: None  # is told of progress now and then

    def ranges(self, count: int) -> list[range]:
        """The shards that are this job's to make."""
        return shard_ranges(count)

    def progress(self, label: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        return progress(label, total, self.observe)

    def batch(self, work: Work) -> Batch:
        return Batch(self.sizes.of(work, on_gpu=self.device.type == "cuda"))

    def read(self, files: Mapping[str, File]) -> Iterator[list[Row]]:
        """The rows of each of these shards. The next is decoded while one is in use."""
        return read_ahead(read_shard(self.store.read(files[name])) for name in sorted(files))

    def make_rows(self, count: int, work: Work, make: RowMaker, series: str = "rows", **reads: Output) -> Output:
        """Adds `count` rows to the stage, a batch at a time. Shards that any earlier run finished are reused.

        `reads` are the stage's upstream datasets, under the names of its arguments.
        """
        batch, label = self.batch(work), self.spec.stage if series == "rows" else f"{self.spec.stage} ({series})"
        with self.progress(label, count) as report, Background(SHARD_WRITERS) as writer:
            for ids, spec, upstream in read_ahead(self._missing_shards(count, series, reads)):
                report(ids.start)
                parts = []
                for part in batch.over(len(ids), partial(_make_part, make, [ids, *upstream])):
                    parts.append(part)
                    report(min(ids.stop, ids.start + len(parts) * batch.size))
                writer.start(self._save_shard, spec, series, ids, chain(*parts))
        files = {shard_name(ids): self.shards[shard_name(ids, series)] for ids in self.ranges(count)}
        return Output(name=series, status="ran", files=files)

    def _missing_shards(
        self, count: int, series: str, reads: Mapping[str, Output]
    ) -> Iterator[tuple[range, Spec, list[list[Row]]]]:
        for ids in self.ranges(count):
            inputs = {name: read.only(ids) for name, read in reads.items()}
            spec = self._shard_spec(series, ids, inputs)
            if not self.forced and (shard := self.store.find(spec)):
                self._keep(shard, ids)
            else:
                yield ids, spec, [next(self.read(read.files))[: len(ids)] for read in inputs.values()]

    def _save_shard(self, spec: Spec, series: str, ids: range, rows: Iterable[Row]) -> None:
        with scratch_folder() as folder:
            write_shard(folder / shard_name(ids, series), ({"row": i} | row for i, row in zip(ids, rows, strict=True)))
            self._keep(self.store.save(spec, folder, replace=self.forced), ids)

    def _keep(self, shard: Manifest, ids: range) -> None:
        self.shards.update({name: file.model_copy(update={"rows": len(ids)}) for name, file in shard.files.items()})

    def _shard_spec(self, series: str, ids: range, inputs: Mapping[str, Output]) -> Spec:
        """The stage's own, but with this shard's rows for the total count, and with only the shards that it reads."""
        settings = {name: value for name, value in self.spec.config.get("config", {}).items() if name != "count"}
        return Spec(
            stage=f"{self.spec.stage}/shards",
            version=self.spec.version,
            config=self.spec.config | {"config": settings, "series": series, "rows": [ids.start, ids.stop]},
            inputs=self.spec.inputs | {name: dataset.digest for name, dataset in inputs.items()},
        )

    def folder_of(self, model: Model | Output, parts: Collection[str] = ()) -> AbstractContextManager[Path]:
        """Where a model is on this machine. Of one that a stage made, `parts` may limit the subfolders copied."""
        if isinstance(model, Model):
            return nullcontext(model.path)
        return self.store.local_copy(
            {name: file for name, file in model.files.items() if not parts or name.partition("/")[0] in parts}
        )

    def images(self, rows: Iterable[Row], size: int = 0) -> torch.Tensor:
        """The rows' images [N, 3, R, R] on the device, at `size` pixels or else at the first one's."""
        return from_bytes(upload(pixels_of(list(rows), size), self.device))

    def first_pictures(self, files: Mapping[str, File], column: str = "image") -> list[Image.Image]:
        return [row[column] for row in read_shard(self.store.read(files[min(files)]), SHOWN)]

    def show(self, *rows: Iterable[Image.Image], name: str = PREVIEW) -> None:
        """Sets one of the stage's pictures."""
        contact_sheet([list(row) for row in rows], TILE).save(self.folder / name)

    def train(
        self, trainer: Trainer, steps: int, seed: int, photograph: Callable[[], torch.Tensor] | None = None
    ) -> Figures:
        """Trains with checkpoints in the store, and returns each loss's mean over the last tenth of the run.

        In a team, it returns only on rank 0, which alone saves anything.
        """
        weights = [x for part in trainer.parts.values() if isinstance(part, torch.nn.Module) for x in part.parameters()]
        if self.team.rank:
            train(trainer, steps, seed, StoredCheckpoints(self.store, self.spec, saves=False))
            self.team.require_agreement(weights)
            raise SystemExit
        album = Album(trainer, steps, photograph) if photograph else None
        with deferred_signals() as stopping, self.progress(self.spec.stage, steps) as report, Background() as uploader:
            checkpoints = StoredCheckpoints(self.store, self.spec, uploader.start)
            history = train(album or trainer, steps, seed, checkpoints, report, stopping)
            if stopping():
                log.info("%s: saving a checkpoint before stopping", self.spec.stage)
        self.team.require_agreement(weights)
        draw_curves(history, steps).save(self.folder / "preview-losses.png")
        if album:
            self.show(*map(to_pictures, album.pages.unbind(1)), name="preview-during-training.png")
        return {"steps": steps} | {
            name: round(fmean(values[-len(values) // 10 :]), 4) for name, values in history.items()
        }


def pixels_of(rows: Sequence[Row], size: int = 0) -> torch.Tensor:
    """Bytes [N, 3, R, R]."""
    size = size or rows[0]["image"].width
    return stack_pictures(row["image"] if row["image"].width == size else square(row["image"], size) for row in rows)


def _make_part(make: RowMaker, columns: Sequence[Sequence[Any]], part: slice) -> Iterable[Row]:
    return make(*(column[part] for column in columns))
