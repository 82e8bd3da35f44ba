"""A deployment for each prompt, and the process that runs them."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from prefect import get_client
from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType

from podia.flows.adapt import adapt
from podia.flows.request import Request
from podia.flows.server import Server
from podia.tasks.progress import log

POLL_SECONDS = 2


def serve_requests(
    server: Server, general: Request, listed: Sequence[tuple[Request, str | None]], where: Mapping[str, Any]
) -> None:
    """Runs until stopped, one run to a GPU. A listed request runs on its cron schedule or, without one, now."""
    gpus = torch.cuda.device_count() if where["device"] in ("", "cuda") else 1
    runner = Runner("podia", query_seconds=POLL_SECONDS, limit=max(1, gpus))

    def deploy(name: str, request: Request, cron: list[str] | None) -> Any:
        parameters, by_name = request.model_dump(mode="json") | dict(where), EntrypointType.MODULE_PATH
        deployment = runner.add_deployment(
            adapt.to_deployment(name, cron=cron, parameters=parameters, paused=False, entrypoint_type=by_name)  # type: ignore[arg-type]
        )
        if server.is_ours:  # then no run can report to it once this process has gone
            server.tell(f"+{deployment}")
        return deployment

    deploy(f"any prompt ({general.preset})", general, None)
    schedules: dict[str, tuple[Request, set[str | None]]] = {}
    for request, cron in listed:
        schedules.setdefault(request.id, (request, set()))[1].add(cron)
    with get_client(sync_client=True) as client:
        for request, crons in schedules.values():
            deployment = deploy(deployment_name(request), request, sorted(filter(None, crons)) or None)
            if None in crons:
                client.create_flow_run_from_deployment(deployment, name=request.prompt)
    log.info("Prompts being served: %d. Ctrl-C stops.", len(schedules))
    asyncio.run(runner.start())


def deployment_name(request: Request) -> str:
    """Prefect refuses some marks in names, and the run's id keeps similar prompts apart."""
    words = " ".join(re.findall(r"\w+", request.prompt))[:60]
    return f"{words} ({request.id})"
