"""Turns a function into a Prefect task whose result is cached in the store."""

import gc
import inspect
import time
import traceback
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Concatenate, Literal, ParamSpec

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


def stage(version: int) -> Callable[[Callable[Concatenate[Job, P], Figures]], Callable[Concatenate[Run, P], Output]]:
    """Every argument enters the key: a model or an upstream output by its digest, anything else as JSON.

    Raise `version` whenever the same arguments would give another result.
    """

    def decorate(make: Callable[Concatenate[Job, P], Figures]) -> Callable[Concatenate[Run, P], Output]:
        name = make.__name__

        # Prefect keeps no result of its own: its records can outlive the files, and can hold pickles.
        @task(name=name, task_run_name=name, description=make.__doc__, cache_policy=NO_CACHE, persist_result=False)
        def cached(run: Run, arguments: dict[str, Any]) -> State[Output]:
            store, spec = Store(run.store), _spec(name, version, arguments)
            if hit := _find(run, store, spec):
                output = _output(store, hit, "cached")
            else:
                log.info("%s: running", name)
                output = _output(store, _compute(run, store, spec, make, arguments), "ran")
            log.info("%s: %s", name, "cached" if hit else f"done in {output.seconds:.0f} s")
            publish_artifact(store, spec, output)
            return Completed(name="Cached" if hit else "Completed", data=output)

        @wraps(make)
        def call(run: Run, /, *args: P.args, **kwargs: P.kwargs) -> Output:
            _, *named = inspect.signature(make).bind(run, *args, **kwargs).arguments.items()
            arguments = dict(named)
            if not run.dry_run:
                output: Output = cached(run, arguments, return_state=True).result()  # type: ignore[assignment]
                return output
            if any(isinstance(value, Output) and value.status == "pending" for value in arguments.values()):
                return Output(name=name, status="pending")
            store, spec = Store(run.store), _spec(name, version, arguments)
            if hit := _find(run, store, spec):
                return _output(store, hit, "cached")
            return Output(name=name, status="pending", uri=store.uri(spec.address))

        return call

    return decorate


def _spec(name: str, version: int, arguments: dict[str, Any]) -> Spec:
    inputs = {key: value.digest for key, value in arguments.items() if isinstance(value, Model | Output)}
    config = {key: to_jsonable_python(value) for key, value in arguments.items() if key not in inputs}
    return Spec(stage=name, version=version, config=config, inputs=inputs)


def _find(run: Run, store: Store, spec: Spec) -> Manifest | None:
    return None if spec.stage in run.force else store.find(spec)


def _compute(run: Run, store: Store, spec: Spec, make: Callable[..., Figures], arguments: dict[str, Any]) -> Manifest:
    started, forced = time.monotonic(), spec.stage in run.force
    with scratch_folder() as folder:
        job = Job(store, spec, torch.device(run.device), run.batch, forced, folder)
        figures = _releasing_models(spec.stage, partial(make, job, **arguments))
        files = dict(sorted(job.shards.items())) | store.upload(spec.address, folder)
    licences = sorted(
        {licence for value in arguments.values() if isinstance(value, Input) for licence in value.licences}
    )
    manifest = Manifest(spec=spec, files=files, figures=figures, seconds=time.monotonic() - started, licences=licences)
    manifest = store.publish(manifest, replace=forced)
    StoredCheckpoints(store, spec).clear()
    return manifest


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
