"""A small process that outlives a podia command, however that ends, and tidies up after it.

Its arguments are the command's process id and, if it is to run one, the command line of a Prefect server. On stdin it
is told "+ID" when a flow run starts and "-ID" when it has ended. A deployment's id stands for all its runs.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from uuid import UUID

import psutil

STOP_SECONDS = 10
CHECKPOINT_SECONDS = 60


def guard(process: str, *server_command: str) -> None:
    server = subprocess.Popen(server_command, stdin=subprocess.DEVNULL) if server_command else None
    if server:  # so that the command learns of a server that could not start
        threading.Thread(target=lambda: os._exit(server.wait()), daemon=True).start()
    unfinished: set[str] = set()
    try:
        for line in sys.stdin:
            (unfinished.add if line[0] == "+" else unfinished.discard)(line[1:].strip())
        if unfinished:
            _mark_crashed([*map(UUID, unfinished)])
            for folder in (
                () if psutil.pid_exists(int(process)) else Path(tempfile.gettempdir()).glob(f"podia-{process}-*")
            ):
                shutil.rmtree(folder, ignore_errors=True)
    finally:
        if server:
            server.terminate()
            time.sleep(STOP_SECONDS)  # cut short by the thread above
            server.kill()


def _mark_crashed(ids: list[UUID]) -> None:
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter
    from prefect.states import Crashed

    message = "Its process was killed. `podia resume` goes on from the last shard or checkpoint."
    going = {"state": {"type": {"any_": ["RUNNING", "PENDING"]}}}
    with get_client(sync_client=True) as client:
        for field in ("id", "deployment_id"):
            for run in client.read_flow_runs(
                flow_run_filter=FlowRunFilter.model_validate(going | {field: {"any_": ids}})
            ):
                for task in client.read_task_runs(
                    flow_run_filter=FlowRunFilter.model_validate({"id": {"any_": [run.id]}})
                ):
                    if not (task.state and task.state.is_final()):
                        client.set_task_run_state(task.id, Crashed(message=message), force=True)
                client.set_flow_run_state(run.id, Crashed(message=message), force=True)
                if field == "deployment_id":
                    _stop_process_of(run.id)


def _stop_process_of(run: UUID) -> None:
    """A served run has its own, which would keep its GPU with no server to report to. SIGTERM saves a checkpoint."""
    everyone = psutil.process_iter(["environ"])
    own = [each for each in everyone if (each.info["environ"] or {}).get("PREFECT__FLOW_RUN_ID") == str(run)]
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in own:
            with suppress(psutil.NoSuchProcess):
                stop(process)
        own = psutil.wait_procs(own, CHECKPOINT_SECONDS)[1]


if __name__ == "__main__":
    guard(*sys.argv[1:])
