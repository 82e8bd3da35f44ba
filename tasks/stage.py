"""Turns a function into a Prefect task whose result is cached in the store."""

import inspect
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, Generic, Literal, ParamSpec

import torch
from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run
from prefect.states import Completed, State
from pydantic_core import to_jsonable_python

from podia.models.team import ALONE, Team
from podia.storage.checkpoints import StoredCheckpoints
from podia.storage.heartbeats import claim
from podia.storage.manifest import Figures, Manifest, Spec
from podia.storage.runs import note_stage
from podia.storage.store import Store, scratch_folder
from podia.tasks.artifacts import progress_artifact, publish_artifact
from podia.tasks.crashes import mark_crashed, unended
from podia.tasks.estimates import estimate_seconds
from podia.tasks.failures import plainly, releasing_models
from podia.tasks.gpus import hold_devices
from podia.tasks.job import Job
from podia.tasks.progress import log
from podia.tasks.ranks import leading
from podia.tasks.references import OUTLINE, Input, Model, Output, Run
from podia.tasks.spread import ShareJob, spread

P = ParamSpec("P")
Arguments = dict[str, Any]
Split = Literal["shards", "ranks"] | None


_collected: ContextVar[list[Output] | None] = ContextVar("collected", default=None)


@contextmanager
def collected() -> Iterator[list[Output]]:
    """Yields a list that gains the output of each stage that is called inside the block."""
    token = _collected.set(outputs := list[Output]())
    try:
        yield outputs
    finally:
        _collected.reset(token)


def stage(
    version: int, split: Split = None, name: str = ""
) -> Callable[[Callable[Concatenate[Job, P], Figures]], "Stage[P]"]:
    """Every argument enters the key: a model or an upstream output by its digest, anything else as JSON.

    Raise `version` whenever the same arguments would give another result. `split` is how it can use several devices.
    """
    return lambda make: Stage(make, version, split, name or make.__name__.replace("_", "-"))


class Stage(Generic[P]):
    def __init__(self, make: Callable[Concatenate[Job, P], Figures], version: int, split: Split, name: str) -> None:
        self.make: Callable[..., Figures] = make
        self.name, self.version, self.split = name, version, split
        self.__module__ = make.__module__

        # Prefect keeps no result of its own: its records can outlive the files, and can hold pickles.
        @task(
            name=self.name,
            task_run_name=self.name,
            description=make.__doc__,
            cache_policy=NO_CACHE,
            persist_result=False,
        )
        def cached(run: Run, arguments: Arguments) -> "State[Output]":  # quoted: Dask cannot always unpickle the class
            try:
                output = self._find_or_compute(run, arguments)
            except Exception as error:
                raise plainly(error) from error.__cause__
            publish_artifact(Store(run.store), self._spec(arguments), output)
            return Completed(name="Cached" if output.status == "cached" else "Completed", data=output)

        self.task = cached

    def __reduce__(self) -> str:
        """Reaches other processes by name."""
        return self.name.replace("-", "_")

    def named(self, name: str) -> "Stage[P]":
        """The same work as a stage of its own, so that a run can hold both."""
        return Stage(self.make, self.version, self.split, name)

    def __call__(self, run: Run, /, *args: P.args, **kwargs: P.kwargs) -> Output:
        arguments = self._named(*args, **kwargs)
        if run is OUTLINE:
            models = [value.location for value in arguments.values() if isinstance(value, Model)]
            output = Output(name=self.name, status="pending", figures={"models": models})
        elif run.dry_run:
            output = self._foresee(run, arguments)
        else:
            output = self.task(run, arguments, return_state=True).result()  # type: ignore[assignment]
        if (outputs := _collected.get()) is not None:
            outputs.append(output)
        return output

    def alone(self, new_job: Callable[..., Job], run: Run, /, *args: P.args, **kwargs: P.kwargs) -> Output:
        """Runs the stage outside any flow, and stores it as a flow would."""
        return self._compute(new_job, run, self._named(*args, **kwargs))

    def _named(self, *args: Any, **kwargs: Any) -> Arguments:
        _, *named = inspect.signature(self.make).bind(None, *args, **kwargs).arguments.items()
        return dict(named)

    def _spec(self, arguments: Arguments) -> Spec:
        inputs = {key: value.digest for key, value in arguments.items() if isinstance(value, Model | Output)}
        config = {key: to_jsonable_python(value) for key, value in arguments.items() if key not in inputs}
        return Spec(stage=self.name, version=self.version, config=config, inputs=inputs)

    def _foresee(self, run: Run, arguments: Arguments) -> Output:
        store, spec = Store(run.store), self._spec(arguments)
        known = not any(isinstance(value, Output) and value.status == "pending" for value in arguments.values())
        if known and (hit := self._find(run, spec)):
            return hit
        seconds = estimate_seconds(store, spec, [key for key, value in arguments.items() if isinstance(value, Model)])
        return Output(name=self.name, status="pending", uri=store.uri(spec.address) if known else None, seconds=seconds)

    def _find(self, run: Run, spec: Spec) -> Output | None:
        store = Store(run.store)
        return None if self.name in run.force or not (hit := store.find(spec)) else Output.of(store, hit, "cached")

    def _find_or_compute(self, run: Run, arguments: Arguments) -> Output:
        store, spec = Store(run.store), self._spec(arguments)
        note_stage(store, run.id, spec.address)
        if not (hit := self._find(run, spec)):
            needs = [
                file.path for read in arguments.values() if isinstance(read, Output) for file in read.files.values()
            ]
            with claim(store, spec.address, needs, flow_run.id) as dead:
                for lost in unended("id", dead) if dead else ():
                    mark_crashed(lost, f"It stopped answering, and another run took over its {self.name} stage.")
                if not (hit := self._find(run, spec)):  # the run that this one waited for may have made it
                    return self._compute(partial(Job, observe=progress_artifact(self.name)), run, arguments)
        log.info("%s: cached", self.name)
        return hit

    def _compute(self, new_job: Callable[..., Job], run: Run, arguments: Arguments) -> Output:
        log.info("%s: running", self.name)
        store, spec, forced, spread_seconds = Store(run.store), self._spec(arguments), self.name in run.force, 0.0
        if forced:
            StoredCheckpoints(store, spec).clear()
        if self.split == "shards" and run.scale.workers > 1:
            started = time.monotonic()
            spread(self.name, run.scale, partial(self._share, run, arguments))
            run, spread_seconds = run.model_copy(update={"force": ()}), time.monotonic() - started
        ranks = min(run.scale.ranks, arguments["config"].batch) if self.split == "ranks" else 1
        with scratch_folder() as folder:
            with (
                hold_devices(run.device, ranks) as devices,
                leading(devices, partial(self._work, Job, run, arguments)) as team,
            ):
                started = time.monotonic() - spread_seconds
                job, figures = self._work(new_job, run, arguments, devices[0], team, folder)
            files = dict(sorted(job.shards.items())) | store.upload(spec.address, folder)
        licences = {licence for value in arguments.values() if isinstance(value, Input) for licence in value.licences}
        seconds = time.monotonic() - started
        made = Manifest(spec=spec, files=files, figures=figures, seconds=seconds, licences=sorted(licences))
        manifest = store.publish(made, replace=forced)
        StoredCheckpoints(store, spec).clear()
        log.info("%s: done in %.0f s", self.name, seconds)
        return Output.of(store, manifest, "ran")

    def _work(
        self,
        new_job: Callable[..., Job],
        run: Run,
        arguments: Arguments,
        device: torch.device,
        team: Team = ALONE,
        folder: Path = Path(os.devnull),
    ) -> tuple[Job, Figures]:
        """Only the process that publishes the stage gets as far as writing to `folder`."""
        job = new_job(
            Store(run.store), self._spec(arguments), device, run.batch, self.name in run.force, folder, team=team
        )
        return job, releasing_models(self.name, partial(self.make, job, **arguments))

    def _share(self, run: Run, arguments: Arguments, worker: int) -> None:
        here = {key: value.here() if isinstance(value, Model) else value for key, value in arguments.items()}
        with hold_devices(run.device) as (device,):
            self._work(partial(ShareJob, worker=worker, workers=run.scale.workers), run, here, device)
