"""Real services on loopback, and podia as a process of its own."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from helpers import QUICK, set_options

BIN = Path(sys.executable).parent
SECRET = "s3cr3t-that-must-never-show"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=180, pause=0.05):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(httpx.TransportError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def environment(home, **more):
    """With a Prefect database of its own."""
    return os.environ | {"PREFECT_HOME": str(home), "OMP_NUM_THREADS": "1"} | more


def podia_line(*arguments, changes=None):
    options = [] if changes is None else ["--preset=mini", *set_options(QUICK | changes)]
    return [sys.executable, "-m", "podia", *map(str, arguments), *options]


@contextmanager
def started(line, env, log):
    with Path(log).open("w") as output, subprocess.Popen(line, env=env, stdout=output, stderr=output) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(process.pid).children(recursive=True)
                process.terminate()
                for straggler in psutil.wait_procs([*family, psutil.Process(process.pid)], 15)[1]:
                    straggler.kill()


def api(url, path, **body):
    response = httpx.post(f"{url}/{path}", json=body, trust_env=False, timeout=60)
    response.raise_for_status()
    return response.json()


def s3_environment(port):
    endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    return endpoint | {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_DEFAULT_REGION": "us-east-1"}
