"""Running a flow from a script."""

import time
from typing import Any

from prefect import Flow, get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import FlowRun, State, TaskRun

from podia.flows.server import prefect_server
from podia.tasks.references import Output

RECORDING_SECONDS = 15.0


def run_flow(flow: Flow[..., list[Output]], *arguments: Any) -> list[Output]:
    """Runs a flow, then waits for the server to record its tasks: a temporary one loses what is queued at exit."""
    with prefect_server() as server, get_client(sync_client=True) as client:
        state: Any = flow.with_options(on_running=[_guard])(*arguments, return_state=True)
        this_run = FlowRunFilter(id=FlowRunFilterId(any_=[state.state_details.flow_run_id]))
        deadline = time.monotonic() + RECORDING_SECONDS
        while time.monotonic() < deadline and not _all_recorded(state, client.read_task_runs(flow_run_filter=this_run)):
            time.sleep(0.1)
        server.tell(f"-{state.state_details.flow_run_id}")
    return _outputs(state)


def _outputs(state: State[list[Output]]) -> list[Output]:
    """Under a running event loop, as in Jupyter, Prefect would otherwise return a coroutine."""
    return list(state.result(_sync=True))  # type: ignore[call-overload]


def _guard(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    with prefect_server() as server:
        server.tell(f"+{flow_run.id}")


def _all_recorded(flow_state: State[list[Output]], tasks: list[TaskRun]) -> bool:
    """A completed flow has a task for each output, and a failed one ends with the task that failed."""
    ended = {task.name: task.state for task in tasks if task.state and task.state.is_final()}
    if flow_state.is_completed():
        return all(output.name in ended for output in _outputs(flow_state))
    return not all(state.is_completed() for state in ended.values())
