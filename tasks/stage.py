"""Turns a function into a Prefect task whose result is cached in the store."""

import gc
import inspect
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, Generic, Literal, ParamSpec, cast

import torch
from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, State
from pydantic_core import to_jsonable_python

from podia.errors import DivergedError
from podia.storage.checkpoints import StoredCheckpoints
from podia.storage.manifest import Figures, Manifest, Spec
from podia.storage.store import Store, scratch_folder
from podia.tasks.artifacts import publish_artifact
from podia.tasks.job import Job
from podia.tasks.progress import log
from podia.tasks.references import PREVIEW, Input, Model, Output, Run

P = ParamSpec("P")


def stage(version: int) -> Callable[[Callable[Concatenate[Job, P], Figures]], "Stage[P]"]:
    """Every argument enters the key: a model or an upstream output by its digest, anything else as JSON.

    Raise `version` whenever the same arguments would give another result.
    """
    return lambda make: Stage(make, version)


class Stage(Generic[P]):
    def __init__(self, make: Callable[Concatenate[Job, P], Figures], version: int) -> None:
        self.make, self.name, self.version = make, make.__name__, version

        # Prefect keeps no result of its own: its records can outlive the files, and can hold pickles.
        @task(
            name=self.name,
            task_run_name=self.name,
            description=make.__doc__,
            cache_policy=NO_CACHE,
            persist_result=False,
        )
        def cached(run: Run, arguments: dict[str, Any]) -> State[Output]:
            output = self._find(run, arguments) or self._compute(Job, run, arguments)
            publish_artifact(Store(run.store), self._spec(arguments), output)
            return Completed(name="Cached" if output.status == "cached" else "Completed", data=output)

        self.task = cached

    def __call__(self, run: Run, /, *args: P.args, **kwargs: P.kwargs) -> Output:
        arguments = self._named(*args, **kwargs)
        if not run.dry_run:
            output: Output = self.task(run, arguments, return_state=True).result()  # type: ignore[assignment]
            return output
        if any(isinstance(value, Output) and value.status == "pending" for value in arguments.values()):
            return Output(name=self.name, status="pending")
        uri = Store(run.store).uri(self._spec(arguments).address)
        return self._find(run, arguments) or Output(name=self.name, status="pending", uri=uri)

    def alone(self, new_job: Callable[..., Job], run: Run, /, *args: P.args, **kwargs: P.kwargs) -> Output:
        """Runs the stage outside any flow, and stores it as a flow would."""
        return self._compute(new_job, run, self._named(*args, **kwargs))

    def _named(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        _, *named = inspect.signature(self.make).bind(None, *args, **kwargs).arguments.items()
        return dict(named)

    def _spec(self, arguments: dict[str, Any]) -> Spec:
        inputs = {key: value.digest for key, value in arguments.items() if isinstance(value, Model | Output)}
        config = {key: to_jsonable_python(value) for key, value in arguments.items() if key not in inputs}
        return Spec(stage=self.name, version=self.version, config=config, inputs=inputs)

    def _find(self, run: Run, arguments: dict[str, Any]) -> Output | None:
        store = Store(run.store)
        if self.name in run.force or not (hit := store.find(self._spec(arguments))):
            return None
        if not run.dry_run:
            log.info("%s: cached", self.name)
        return _output(store, hit, "cached")

    def _compute(self, new_job: Callable[..., Job], run: Run, arguments: dict[str, Any]) -> Output:
        log.info("%s: running", self.name)
        store, spec, started, forced = Store(run.store), self._spec(arguments), time.monotonic(), self.name in run.force
        with scratch_folder() as folder:
            job = new_job(store, spec, torch.device(run.device), run.batch, forced, folder)
            figures = _releasing_models(self.name, partial(cast(Callable[..., Figures], self.make), job, **arguments))
            files = dict(sorted(job.shards.items())) | store.upload(spec.address, folder)
        licences = {licence for value in arguments.values() if isinstance(value, Input) for licence in value.licences}
        seconds = time.monotonic() - started
        made = Manifest(spec=spec, files=files, figures=figures, seconds=seconds, licences=sorted(licences))
        manifest = store.publish(made, replace=forced)
        StoredCheckpoints(store, spec).clear()
        log.info("%s: done in %.0f s", self.name, seconds)
        return _output(store, manifest, "ran")


def _releasing_models(name: str, work: Callable[[], Figures]) -> Figures:
    """Prefect holds on to a failed task's exception, whose frames would keep the models alive."""
    try:
        return work()
    except Exception as error:
        error.add_note(f"in the {name} stage")
        cause: BaseException | None = error
        while cause:
            cause.add_note("".join(traceback.format_tb(cause.__traceback__)).rstrip())
            cause.__traceback__, cause = None, cause.__cause__ or cause.__context__
        if isinstance(error, DivergedError):
            error.args = (f"The {name} stage failed. {error}",)
        raise
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _output(store: Store, manifest: Manifest, status: Literal["ran", "cached"]) -> Output:
    files = dict(manifest.files)
    return Output(
        name=manifest.spec.stage,
        status=status,
        uri=store.uri(manifest.spec.address),
        preview=files.pop(PREVIEW),
        files=files,
        figures=manifest.figures,
        seconds=round(manifest.seconds, 1),
        licences=tuple(manifest.licences),
    )
