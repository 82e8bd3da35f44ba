"""The Prefect server that a command talks to: the user's, or one of its own that cannot outlive it."""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from subprocess import PIPE, Popen

from filelock import FileLock
from prefect import get_client
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from podia.errors import InputError, PodiaError
from podia.tasks.progress import log

START_SECONDS = 180.0
_current: ContextVar["Server | None"] = ContextVar("server", default=None)


@dataclass
class Server:
    api: str
    is_ours: bool
    guardian: "Popen[str]"

    @property
    def ui(self) -> str:
        return (None if self.is_ours else get_current_settings().ui_url) or self.api.removesuffix("/api")

    def tell(self, line: str) -> None:
        print(line, file=self.guardian.stdin, flush=True)


@contextmanager
def prefect_server(port: int | None = None) -> Iterator[Server]:
    """With a `port`, a server of our own has the UI and runs schedules. Inner uses share the outer one's server."""
    if outer := _current.get():
        yield outer
        return
    with ExitStack() as cleanup:
        cleanup.enter_context(_no_proxy_for_loopback())
        server = _users(cleanup) if require_users_server() else _own(port, cleanup)
        cleanup.callback(_current.reset, _current.set(server))
        yield server


def require_users_server() -> str | None:
    """Says that the configured server answers, if there is one."""
    if not PREFECT_API_URL.value():
        return None
    if error := _trouble():
        raise InputError(f"No Prefect server answers at PREFECT_API_URL ({error}). Start it, or unset the variable.")
    return "the server at PREFECT_API_URL answers"


def _users(cleanup: ExitStack) -> Server:
    return Server(PREFECT_API_URL.value(), False, _guardian([], {}, cleanup))


def _own(port: int | None, cleanup: ExitStack) -> Server:
    log.info("Starting a %sPrefect server", "" if port else "temporary ")
    api, home = f"http://127.0.0.1:{(number := _free_port(port))}/api", get_current_settings().home
    cleanup.enter_context(temporary_settings({PREFECT_API_URL: api}))
    command = [sys.executable, "-P", "-m", "podia.flows.gate", str(number)]
    bare = {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT_SERVER_UI_ENABLED": "false"}
    options = {"PREFECT__SERVER_FINAL": "1", "PREFECT_SERVER_UI_API_URL": "/api"} | ({} if port else bare)
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "podia-start.lock"):  # two servers that migrate one database at once would break it
        guardian, deadline = _guardian(command, options, cleanup), time.monotonic() + START_SECONDS
        while _trouble():
            if guardian.poll() is not None or time.monotonic() > deadline:
                raise PodiaError(f"The Prefect server did not start. See {home / 'podia-server.log'}.")
            time.sleep(0.1)
    cleanup.callback(APILogWorker.drain_all)  # while there is still a server to take the last lines
    return Server(api, True, guardian)


def _guardian(server_command: list[str], options: dict[str, str], cleanup: ExitStack) -> "Popen[str]":
    settings = get_current_settings()
    settings.home.mkdir(parents=True, exist_ok=True)
    with (settings.home / "podia-server.log").open("a") as logs:
        guardian = Popen(
            [sys.executable, "-P", "-m", "podia.flows.guardian", str(os.getpid()), *server_command],
            env=os.environ | settings.to_environment_variables(exclude_unset=True) | options,
            stdin=PIPE,
            stdout=logs,
            stderr=logs,
            text=True,
            start_new_session=True,  # out of reach of Ctrl-C
        )
    return cleanup.enter_context(guardian)


def _trouble() -> Exception | None:
    with _no_proxy_for_loopback(), get_client(sync_client=True) as client:
        return client.api_healthcheck()


@contextmanager
def _no_proxy_for_loopback() -> Iterator[None]:
    """A proxy cannot reach this machine's own server. Prefect's clients, and its processes, read the environment."""
    before = os.environ.get("no_proxy")
    listed = before or os.environ.get("NO_PROXY", "")
    os.environ["no_proxy"] = listed if listed == "*" else f"{listed},127.0.0.1,localhost".lstrip(",")
    try:
        yield
    finally:
        os.environ.pop("no_proxy", None)
        os.environ.update({} if before is None else {"no_proxy": before})


def _free_port(wanted: int | None) -> int:
    try:
        with socket.create_server(("127.0.0.1", wanted or 0)) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Port {wanted} is not free. Choose another with --port or, if a Prefect server has it, set "
            f"PREFECT_API_URL=http://127.0.0.1:{wanted}/api."
        ) from error
