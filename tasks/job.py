"""What a stage works with while it runs: its rows, its files and its training."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import torch
from PIL import Image

from podia.models.images import contact_sheet
from podia.models.training import Trainer, train
from podia.storage.checkpoints import StoredCheckpoints
from podia.storage.manifest import Figures, File, Spec
from podia.storage.shards import Row, read_shard, shard_name, shard_ranges, write_shard
from podia.storage.store import Store, scratch_folder
from podia.tasks.progress import progress
from podia.tasks.references import PREVIEW, BatchSizes, Output

SHOWN = 8  # pictures in a row of a preview
TILE = 128

RowMaker = Callable[..., Iterable[Row]]  # takes row ids, and then those rows of each dataset that it reads


@dataclass
class Job:
    store: Store
    spec: Spec
    device: torch.device
    batch: BatchSizes
    forced: bool
    folder: Path  # what is written here becomes the stage's files
    shards: dict[str, File] = field(default_factory=dict)

    def rows(self, files: Mapping[str, File]) -> Iterator[Row]:
        """The rows of these shards, with one shard in memory at a time."""
        for name in sorted(files):
            yield from read_shard(self.store.read(files[name]))

    def make_rows(self, count: int, batch: int, make: RowMaker, series: str = "rows", **reads: Output) -> Output:
        """Adds `count` rows to the stage, a batch at a time. Shards that any earlier run finished are reused.

        `reads` are the stage's upstream datasets, under the names of its arguments.
        """
        dataset = {}
        with progress(self.spec.stage if series == "rows" else f"{self.spec.stage} ({series})", count) as report:
            for ids in shard_ranges(count):
                inputs = {name: read.only(ids) for name, read in reads.items()}
                spec, name = self._shard_spec(series, ids, inputs), shard_name(ids, series)
                if self.forced or not (shard := self.store.find(spec)):
                    upstream = [list(self.rows(read.files))[: len(ids)] for read in inputs.values()]
                    rows: list[Row] = []
                    for start in range(0, len(ids), batch):
                        report(ids[start])
                        part = slice(start, start + batch)
                        made = make(ids[part], *(read[part] for read in upstream))
                        rows += [{"row": row_id} | row for row_id, row in zip(ids[part], made, strict=True)]
                    with scratch_folder() as folder:
                        write_shard(folder / name, rows)
                        shard = self.store.save(spec, folder, replace=self.forced)
                self.shards[name] = dataset[shard_name(ids)] = shard.files[name].model_copy(update={"rows": len(ids)})
        return Output(name=series, status="ran", files=dataset)

    def _shard_spec(self, series: str, ids: range, inputs: Mapping[str, Output]) -> Spec:
        """The stage's own, but with this shard's rows for the total count, and with only the shards that it reads."""
        settings = {name: value for name, value in self.spec.config.get("config", {}).items() if name != "count"}
        return Spec(
            stage=f"{self.spec.stage}/shards",
            version=self.spec.version,
            config=self.spec.config | {"config": settings, "series": series, "rows": [ids.start, ids.stop]},
            inputs=self.spec.inputs | {name: dataset.digest for name, dataset in inputs.items()},
        )

    def first_pictures(self, files: Mapping[str, File], column: str = "image") -> list[Image.Image]:
        return [row[column] for row, _ in zip(self.rows(files), range(SHOWN), strict=False)]

    def show(self, *rows: Iterable[Image.Image]) -> None:
        """Sets the stage's preview."""
        contact_sheet([list(row) for row in rows], TILE).save(self.folder / PREVIEW)

    def train(self, trainer: Trainer, steps: int, seed: int) -> Figures:
        """Trains with checkpoints in the store, and returns each loss's mean over the last tenth of the run."""
        checkpoints = StoredCheckpoints(self.store, self.spec)
        if self.forced:
            checkpoints.clear()
        with progress(self.spec.stage, steps) as report:
            history = train(trainer, steps, seed, checkpoints, report)
        return {"steps": steps} | {
            name: round(fmean(values[-len(values) // 10 :]), 4) for name, values in history.items()
        }
