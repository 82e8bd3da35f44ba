"""Running flows well from a script or under a worker."""

import os
import time
from pathlib import Path

from prefect import Flow, get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.runtime import deployment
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
        outputs = state.result(raise_on_failure=False)
        this_run = FlowRunFilter(id=FlowRunFilterId(any_=[state.state_details.flow_run_id]))
        deadline = time.monotonic() + RECORDING_SECONDS
        while time.monotonic() < deadline:
            ended = [
                run.state
                for run in client.read_task_runs(flow_run_filter=this_run)
                if run.state and run.state.is_final()
            ]
            if (
                len(ended) == len(outputs)
                if isinstance(outputs, list)
                else not all(end.is_completed() for end in ended)
            ):
                break
            time.sleep(0.2)
    return state.result()


def require_lasting_store(store: str) -> None:
    """A worker runs a flow in a temporary folder, and would delete a relative store along with it."""
    store = store or os.environ.get("PODIA_STORE", "")
    if deployment.id and store and "://" not in store and not Path(store).expanduser().is_absolute():
        raise InputError(f"The store {store!r} is a relative path. A deployment needs an absolute path or a URL.")
