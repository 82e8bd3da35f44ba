"""Running a flow from a script."""

import time

from prefect import Flow, get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import State, TaskRun
from prefect.settings import PREFECT_API_URL

from podia.errors import InputError
from podia.flows.plan import Plan
from podia.tasks.progress import log
from podia.tasks.references import Output

RECORDING_SECONDS = 15.0


def run_flow(flow: Flow[[Plan], list[Output]], plan: Plan) -> list[Output]:
    """Runs a flow, then waits for the server to record its tasks: a temporary one loses what is queued at exit."""
    if not (url := PREFECT_API_URL.value()):
        log.info("Starting a temporary Prefect server")
    with get_client(sync_client=True) as client:
        if url and (error := client.api_healthcheck()):
            raise InputError(
                f"No Prefect server answers at PREFECT_API_URL ({error}). Start it, or unset the variable."
            )
        state = flow(plan, return_state=True)
        this_run = FlowRunFilter(id=FlowRunFilterId(any_=[state.state_details.flow_run_id]))
        deadline = time.monotonic() + RECORDING_SECONDS
        while time.monotonic() < deadline and not _all_recorded(state, client.read_task_runs(flow_run_filter=this_run)):
            time.sleep(0.2)
    return state.result()


def _all_recorded(flow_state: State[list[Output]], tasks: list[TaskRun]) -> bool:
    """A completed flow has a task for each output, and a failed one ends with the task that failed."""
    ended = [task.state for task in tasks if task.state and task.state.is_final()]
    if flow_state.is_completed():
        return len(ended) == len(flow_state.result())
    return not all(state.is_completed() for state in ended)
