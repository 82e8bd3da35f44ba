"""One stage's shards over Dask workers. They meet only in the store, where the stage then finds every shard done."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from PIL.Image import Image
from prefect import task
from prefect.cache_policies import NO_CACHE

from podia.storage.manifest import File
from podia.tasks.job import Job
from podia.tasks.references import Scale


@dataclass
class ShareJob(Job):
    """Makes every `workers`th shard of each series, and nothing else."""

    worker: int = 0
    workers: int = 1

    def ranges(self, count: int) -> list[range]:
        return super().ranges(count)[self.worker :: self.workers]

    def first_pictures(self, files: Mapping[str, File], column: str = "image") -> list[Image]:
        return []

    def show(self, *rows: Iterable[Image], name: str = "") -> None:
        """The stage does this once, afterwards."""


@task(name="shards", task_run_name="{name}: share {worker}", cache_policy=NO_CACHE, persist_result=False)
def _share(name: str, worker: int, work: Callable[[int], None]) -> None:
    work(worker)


def spread(name: str, scale: Scale, work: Callable[[int], None]) -> None:
    """Calls `work` with each worker's number, on the scheduler's workers or else on new ones here."""
    from prefect_dask import DaskTaskRunner  # an extra

    local = {"n_workers": scale.workers, "threads_per_worker": 1, "memory_limit": 0}
    local |= {"host": "127.0.0.1", "dashboard_address": None}  # type: ignore[dict-item]
    with DaskTaskRunner(address=scale.scheduler) if scale.scheduler else DaskTaskRunner(cluster_kwargs=local) as runner:
        shares = [runner.submit(_share, {"name": name, "worker": n, "work": work}) for n in range(scale.workers)]
        for share in shares:
            share.result()
