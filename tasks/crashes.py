"""Telling Prefect of runs that died, which it would otherwise show as running for ever."""

from collections.abc import Collection
from typing import Literal
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.states import Crashed


def unended(field: Literal["id", "deployment_id"], ids: Collection[str]) -> list[UUID]:
    """The flow runs, with one of these in that field, that Prefect takes to be under way."""
    wanted = {"state": {"type": {"any_": ["RUNNING", "PENDING"]}}, field: {"any_": list(ids)}}
    with get_client(sync_client=True) as client:
        return [run.id for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(wanted))]


def mark_crashed(run: UUID, message: str) -> None:
    with get_client(sync_client=True) as client:
        for task in client.read_task_runs(flow_run_filter=FlowRunFilter.model_validate({"id": {"any_": [run]}})):
            if not (task.state and task.state.is_final()):
                client.set_task_run_state(task.id, Crashed(message=message), force=True)
        client.set_flow_run_state(run, Crashed(message=message), force=True)
