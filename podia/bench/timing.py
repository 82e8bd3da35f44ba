"""A stage's job that also measures its steady pace."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from podia.models.eg3d.finetune import Finetuner
from podia.models.training import Parts, Trainer, save_checkpoint
from podia.storage.manifest import Figures
from podia.storage.store import scratch_folder
from podia.tasks.job import Job, RowMaker
from podia.tasks.references import Output, Work

WARM_STEPS = 16  # one round of the lazy regularisers
AUGMENT_P = 0.3  # a real run starts at 0 and can reach 0.5; augmenting takes longer as p rises


class Stopwatch(dict[str, float]):
    """Seconds for one unit of each piece of work."""

    @contextmanager
    def time(self, name: str, units: float, device: torch.device) -> Iterator[None]:
        wait = torch.get_device_module(device).synchronize
        wait(device)
        started = time.perf_counter()
        yield
        wait(device)
        self[name] = (time.perf_counter() - started) / units


@dataclass
class TimedJob(Job):
    watch: Stopwatch = field(default_factory=Stopwatch)

    def make_rows(self, count: int, work: Work, make: RowMaker, series: str = "rows", **reads: Output) -> Output:
        """From reading the first shard to publishing the last, after one batch that loads the models."""
        Job.make_rows(replace(self, shards={}), min(count, self.batch(work).size), work, make, "warm-up", **reads)
        with self.watch.time(self.spec.stage, count, self.device):
            return super().make_rows(count, work, make, series, **reads)

    def train(self, trainer: Trainer, steps: int, seed: int, photograph: object = None) -> Figures:
        if isinstance(trainer, Finetuner):
            trainer.ada.p.fill_(AUGMENT_P)
        with ExitStack() as timing:
            window = self.watch.time(self.spec.stage, steps - WARM_STEPS, self.device)
            figures = super().train(_WarmedUp(trainer, lambda: timing.enter_context(window)), steps, seed)
        if isinstance(trainer, Finetuner):
            with scratch_folder() as folder, self.watch.time("checkpoint", 1, self.device):
                save_checkpoint(folder / "checkpoint", trainer.parts, steps, {})
        return figures


@dataclass
class _WarmedUp:
    trainer: Trainer
    start: Callable[[], None]

    @property
    def parts(self) -> Parts:
        return self.trainer.parts

    def step(self, index: int) -> Mapping[str, Tensor]:
        if index == WARM_STEPS:
            self.start()
        return self.trainer.step(index)
