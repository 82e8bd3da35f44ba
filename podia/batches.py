"""Many prompts: one after another, resumed from the store, or served on their schedules."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from podia import adaptation, conditioned
from podia.adaptation import Adaptation, changes_of
from podia.errors import InputError
from podia.flows.cgnerf import CgNerfRequest
from podia.flows.deployments import serve_requests
from podia.flows.diagram import outline
from podia.flows.planning import make_plan
from podia.flows.request import AnyRequest, Request
from podia.flows.server import prefect_server
from podia.places import Place, local_folder
from podia.prompt_lists import Entry, read_prompt_list
from podia.results import Outcome, destination, message_of
from podia.storage.heartbeats import settle
from podia.storage.keys import slug
from podia.storage.manifest import Manifest
from podia.storage.runs import RunRecord, records, summaries
from podia.storage.store import Store, readable_store, store_url
from podia.tasks.progress import log
from podia.tasks.references import Output


class _Flow(NamedTuple):
    request: type[AnyRequest]
    fulfil: Callable[..., Any]
    describe: Callable[..., Any]
    outcome: type[Outcome]


_FLOWS = {
    "adapt": _Flow(Request, adaptation.fulfil, adaptation.describe, Adaptation),
    "cgnerf": _Flow(CgNerfRequest, conditioned.fulfil, conditioned.describe, conditioned.CgNerfTraining),
}
Settings = Mapping[str, Any] | None


def batch(
    file: Place,
    *,
    debias: bool = False,
    preview: bool = False,
    fast: bool = False,
    preset: str = "full",
    config: Place | None = None,
    settings: Settings = None,
    store: Place | None = None,
    device: str | None = None,
    dry_run: bool = False,
    out: Place | None = None,
    overwrite: bool = False,
) -> list[Adaptation]:
    """Adapts to each prompt in a file, now. One that fails has an `error`, and does not stop the rest."""
    entries, general = read_prompt_list(Path(file)), _general(preset, config, settings, preview, fast)
    url = make_plan(general, str(store or ""), device, dry_run=dry_run).run.store  # mistakes that all would share
    requests = [_request(entry, general, debias) for entry in entries]
    for request in () if dry_run else filter(_is_sayable, requests):
        request.record(Store(url), outline(request))  # so that `resume` also finds those that never started
    return _fulfil_all(requests, url, device, dry_run, out, overwrite)


def resume(
    run: str | None = None,
    *,
    settings: Settings = None,
    store: Place | None = None,
    device: str | None = None,
    dry_run: bool = False,
    out: Place | None = None,
    overwrite: bool = False,
) -> list[Adaptation | conditioned.CgNerfTraining]:
    """Goes on with the run whose id or prompt is given, or with every run in the store that stopped unfinished."""
    where = readable_store(store)
    chosen = _stopped(where) if run is None else [found for found in records(where) if run in (found.id, found.prompt)]
    if run is not None and not chosen:
        raise InputError(f"There is no run {run!r} in {where.uri()}. `podia runs` lists them.")
    if not chosen:
        log.info("No run in %s has stopped unfinished.", where.uri())
    requests = [_FLOWS[found.flow].request.model_validate(found.request).changed(settings) for found in chosen]
    copied, unfinished = [], []
    for record, request in zip(chosen, requests, strict=True):
        if request.id == record.id and (outputs := _finished_outputs(where, record)):
            copied.append(_copy(request, where, outputs, None if dry_run else out, overwrite))
        else:
            unfinished.append(request)
    return [*copied, *_fulfil_all(unfinished, store_url(store), device, dry_run, out, overwrite)]


def _finished_outputs(store: Store, run: RunRecord) -> list[Output]:
    """What its record names, if all of it is whole. Today's keys and models have no say in it."""
    manifests = [address and store.manifest(address) for address in run.stages.values()]
    whole = [found for found in manifests if isinstance(found, Manifest) and store.find(found.spec)]
    return [Output.of(store, found, "cached") for found in whole] if len(whole) == len(manifests) else []


def _copy(request: AnyRequest, store: Store, outputs: list[Output], out: Place | None, overwrite: bool) -> Any:
    folder = local_folder(out) / _folder_name(request) if out else None
    chosen = destination(folder, request.result, overwrite, store.uri(), ()) if folder else None
    return _FLOWS[request.flow].describe(request, store, outputs, chosen)


def _stopped(store: Store) -> list[RunRecord]:
    settle(store)
    statuses = {found.id: found.status for found in summaries(store)}
    if live := [run for run, status in statuses.items() if status == "running"]:
        log.info("Still running elsewhere: %s", ", ".join(live))
    return [found for found in records(store) if statuses.get(found.id) in ("failed", "unfinished")]


def serve(
    file: Place | None = None,
    *,
    debias: bool = False,
    preview: bool = False,
    fast: bool = False,
    preset: str = "full",
    config: Place | None = None,
    settings: Settings = None,
    store: Place | None = None,
    device: str | None = None,
    port: int = 4200,
) -> None:
    """Makes a deployment for each prompt in a file, and one for any other, and runs them until it is stopped."""
    general = _general(preset, config, settings, preview, fast)
    listed = [
        (_request(entry, general, debias), entry.cron) for entry in (read_prompt_list(Path(file)) if file else ())
    ]
    url = make_plan(general, str(store or ""), device).run.store
    for request, _ in listed:
        request.texts()  # a wrong one would otherwise be found only when its time came
    with prefect_server(port) as server:
        for request in (request for request, cron in listed if not cron):
            request.record(Store(url), outline(request))  # so that `resume` also finds those that never started
        log.info("The UI is at %s", server.ui)
        serve_requests(server, general, listed, {"store": url, "device": device or ""})


def _general(preset: str, config: Place | None, settings: Settings, preview: bool, fast: bool) -> Request:
    """What the prompts share. Its own prompt is one that the preset is sure to know."""
    request = Request(prompt="", preview=preview, preset=preset, settings=changes_of(config, settings, None, fast))
    return request.model_copy(update={"prompt": request.recipe().pairs.source.caption})


def _request(entry: Entry, general: Request, debias: bool) -> Request:
    seeds = {} if entry.seed is None else {"synthesize.seed": entry.seed, "finetune.seed": entry.seed}
    return general.model_copy(
        update={"prompt": entry.prompt, "subclasses": entry.subclasses, "debias": debias}
    ).changed(seeds)


def _is_sayable(request: Request) -> bool:
    try:
        return bool(request.texts())
    except InputError:
        return False


def _fulfil_all(
    requests: Sequence[AnyRequest], store: str, device: str | None, dry_run: bool, out: Place | None, overwrite: bool
) -> list[Any]:
    folder, results = local_folder(out) if out and not dry_run else None, []
    with nullcontext() if dry_run or not requests else prefect_server():
        for number, request in enumerate(requests, 1):
            log.info("Run %d of %d: %r", number, len(requests), request.prompt)
            flow = _FLOWS[request.flow]
            try:
                own_folder = folder and folder / _folder_name(request)
                results.append(flow.fulfil(request, store, device, (), dry_run, own_folder, overwrite))
            except Exception as error:
                results.append(flow.outcome(prompt=request.prompt, error=message_of(error)))
    return results


def _folder_name(request: AnyRequest) -> str:
    """The same in a batch and in its resumption, and safe whatever the prompt holds."""
    return f"{slug(request.prompt)}-{request.id}".lstrip("-")
