"""What a stage works with while it runs: its rows, its files and its training."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image

from podia.models.devices import Batch, upload
from podia.models.images import contact_sheet, from_bytes, stack_pictures
from podia.models.training import Trainer, train
from podia.storage.background import Background, read_ahead
from podia.storage.checkpoints import StoredCheckpoints
from podia.storage.manifest import Figures, File, Manifest, Spec
from podia.storage.shards import Row, read_shard, shard_name, shard_ranges, write_shard
from podia.storage.store import Store, scratch_folder
from podia.tasks.progress import progress
from podia.tasks.references import PREVIEW, BatchSizes, Output, Work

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
        with progress(label, count) as report, Background(SHARD_WRITERS) as writer:
            for ids, spec, upstream in read_ahead(self._missing_shards(count, series, reads)):
                report(ids.start)
                parts = []
                for part in batch.over(len(ids), partial(_make_part, make, [ids, *upstream])):
                    parts.append(part)
                    report(min(ids.stop, ids.start + len(parts) * batch.size))
                writer.start(self._save_shard, spec, series, ids, chain(*parts))
        files = {shard_name(ids): self.shards[shard_name(ids, series)] for ids in shard_ranges(count)}
        return Output(name=series, status="ran", files=files)

    def _missing_shards(
        self, count: int, series: str, reads: Mapping[str, Output]
    ) -> Iterator[tuple[range, Spec, list[list[Row]]]]:
        for ids in shard_ranges(count):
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

    def images(self, rows: Iterable[Row]) -> torch.Tensor:
        """The rows' images [N, 3, H, W], on the device."""
        return from_bytes(upload(stack_pictures(row["image"] for row in rows), self.device))

    def first_pictures(self, files: Mapping[str, File], column: str = "image") -> list[Image.Image]:
        return [row[column] for row in read_shard(self.store.read(files[min(files)]), SHOWN)]

    def show(self, *rows: Iterable[Image.Image]) -> None:
        """Sets the stage's preview."""
        contact_sheet([list(row) for row in rows], TILE).save(self.folder / PREVIEW)

    def train(self, trainer: Trainer, steps: int, seed: int) -> Figures:
        """Trains with checkpoints in the store, and returns each loss's mean over the last tenth of the run."""
        with progress(self.spec.stage, steps) as report, Background() as uploader:
            checkpoints = StoredCheckpoints(self.store, self.spec, uploader.start)
            if self.forced:
                checkpoints.clear()
            history = train(trainer, steps, seed, checkpoints, report)
        return {"steps": steps} | {
            name: round(fmean(values[-len(values) // 10 :]), 4) for name, values in history.items()
        }


def _make_part(make: RowMaker, columns: Sequence[Sequence[Any]], part: slice) -> Iterable[Row]:
    return make(*(column[part] for column in columns))
