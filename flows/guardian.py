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
            _end_runs(unfinished)
        if unfinished and not psutil.pid_exists(int(process)):
            for folder in Path(tempfile.gettempdir()).glob(f"podia-{process}-*"):
                shutil.rmtree(folder, ignore_errors=True)
    finally:
        if server:
            server.terminate()
            time.sleep(STOP_SECONDS)  # cut short by the thread above
            server.kill()


def _end_runs(ids: set[str]) -> None:
    from podia.tasks.crashes import mark_crashed, unended  # Prefect is slow to import, and seldom needed

    for run in unended("id", ids) + unended("deployment_id", ids):
        processes = _processes_of(run)
        # Two servers on one database share deployments, and the other's runs are not ours to end.
        if all(api == os.environ.get("PREFECT_API_URL") for api in processes.values()):
            mark_crashed(run, "Its process was killed. `podia resume` goes on from the last shard or checkpoint.")
            _stop([*processes])


def _processes_of(run: UUID) -> dict[psutil.Process, str | None]:
    """A served run has its own. With each comes the server that it reports to."""
    everyone = {each: each.info["environ"] or {} for each in psutil.process_iter(["environ"])}
    own = (each for each, variables in everyone.items() if variables.get("PREFECT__FLOW_RUN_ID") == str(run))
    return {each: everyone[each].get("PREFECT_API_URL") for each in own}


def _stop(processes: list[psutil.Process]) -> None:
    """They would keep their GPU with no server to report to. SIGTERM saves a checkpoint."""
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                stop(process)
        processes = psutil.wait_procs(processes, CHECKPOINT_SECONDS)[1]


if __name__ == "__main__":
    guard(*sys.argv[1:])
