"""Many prompts: one after another, resumed from the store, or served on their schedules."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from podia.adaptation import Adaptation, changes_of, fulfil, message_of
from podia.errors import InputError
from podia.flows.deployments import serve_requests
from podia.flows.diagram import outline
from podia.flows.planning import make_plan
from podia.flows.request import Request
from podia.flows.server import prefect_server
from podia.places import Place, local_folder
from podia.prompt_lists import Entry, read_prompt_list
from podia.storage.keys import slug
from podia.storage.runs import records, summaries
from podia.storage.store import Store, store_url
from podia.tasks.progress import log

Settings = Mapping[str, Any] | None


def batch(
    file: Place,
    *,
    debias: bool = False,
    preview: bool = False,
    preset: str = "full",
    config: Place | None = None,
    settings: Settings = None,
    store: Place | None = None,
    device: str | None = None,
    dry_run: bool = False,
    out: Place | None = None,
) -> list[Adaptation]:
    """Adapts to each prompt in a file, now. One that fails has an `error`, and does not stop the rest."""
    entries, general = read_prompt_list(Path(file)), _general(preset, config, settings, preview)
    url = make_plan(general, str(store or ""), device, dry_run=dry_run).run.store  # mistakes that all would share
    requests = [_request(entry, general, debias) for entry in entries]
    for request in () if dry_run else filter(_is_sayable, requests):
        request.record(Store(url), outline(request))  # so that `resume` also finds those that never started
    return _fulfil_all(requests, url, device, dry_run, out)


def resume(
    run: str | None = None,
    *,
    settings: Settings = None,
    store: Place | None = None,
    device: str | None = None,
    dry_run: bool = False,
    out: Place | None = None,
) -> list[Adaptation]:
    """Goes on with the run whose id or prompt is given, or with every run in the store that stopped unfinished."""
    where = Store(url := store_url(store))
    if run is None:
        stopped = {found.id for found in summaries(where) if found.status in ("failed", "unfinished")}
        chosen = [found for found in records(where) if found.id in stopped]
    elif not (chosen := [found for found in records(where) if run in (found.id, found.prompt)]):
        raise InputError(f"There is no run {run!r} in {where.uri()}. `podia runs` lists them.")
    requests = [Request.model_validate(found.request).changed(settings) for found in chosen]
    return _fulfil_all(requests, url, device, dry_run, out)


def serve(
    file: Place | None = None,
    *,
    debias: bool = False,
    preview: bool = False,
    preset: str = "full",
    config: Place | None = None,
    settings: Settings = None,
    store: Place | None = None,
    device: str | None = None,
    port: int = 4200,
) -> None:
    """Makes a deployment for each prompt in a file, and one for any other, and runs them until it is stopped."""
    general = _general(preset, config, settings, preview)
    listed = [
        (_request(entry, general, debias), entry.cron) for entry in (read_prompt_list(Path(file)) if file else ())
    ]
    url = make_plan(general, str(store or ""), device).run.store
    for request, _ in listed:
        request.texts()  # a wrong one would otherwise be found only when its time came
    with prefect_server(port) as server:
        log.info("The UI is at %s", server.ui)
        serve_requests(server, general, listed, {"store": url, "device": device or ""})


def _general(preset: str, config: Place | None, settings: Settings, preview: bool) -> Request:
    """What the prompts share. Its own prompt is one that the preset is sure to know."""
    request = Request(prompt="", preview=preview, preset=preset, settings=changes_of(config, settings, None))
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
    requests: Sequence[Request], store: str, device: str | None, dry_run: bool, out: Place | None
) -> list[Adaptation]:
    folder, results = local_folder(out) if out and not dry_run else None, []
    with nullcontext() if dry_run or not requests else prefect_server():
        for number, request in enumerate(requests, 1):
            log.info("Prompt %d of %d", number, len(requests))
            try:
                results.append(fulfil(request, store, device, (), dry_run, folder and folder / _folder_name(request)))
            except Exception as error:
                results.append(Adaptation(prompt=request.prompt, error=message_of(error)))
    return results


def _folder_name(request: Request) -> str:
    """The same in a batch and in its resumption, and safe whatever the prompt holds."""
    return f"{slug(request.prompt)}-{request.id}".lstrip("-")
