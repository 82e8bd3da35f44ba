"""podia's own server answers only its owner, and starts behind a proxy."""

import os
import shutil
import socket
import subprocess
from http.server import BaseHTTPRequestHandler

import httpx
import pytest
from helpers import browser_page, serving
from services import api, environment, free_port, podia_line, started, wait_for

from podia.flows.gate import is_owner_by_process, is_owner_by_table


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """The proxy is a closed port, so the server starts only if it is left out."""
    home, port, proxy = tmp_path_factory.mktemp("gate"), free_port(), f"http://127.0.0.1:{free_port()}"
    env = environment(home, http_proxy=proxy, HTTP_PROXY=proxy, no_proxy="", NO_PROXY="")
    with started(podia_line("ui", "--port", port, "--no-browser"), env, home / "log"):
        wait_for(lambda: "The UI is at" in (home / "log").read_text())
        yield f"http://127.0.0.1:{port}"


class BlankPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<p>Another site</p>")


ATTEMPTS = """async url => {
  const body = new Blob([JSON.stringify({name: location.port})]);  // with no Content-Type, so with no preflight
  await fetch(`${url}/api/flows/`, {method: "POST", mode: "no-cors", body});
  const read = await fetch(`${url}/api/admin/version`).then(response => response.ok, () => false);
  const socket = new WebSocket(`${url.replace("http", "ws")}/api/events/out`, "prefect");
  return [read, await new Promise(done => { socket.onopen = () => done(true); socket.onerror = () => done(false); })];
}"""


def test_a_page_of_another_origin_can_neither_read_nor_write(url):
    with serving(BlankPage) as other, browser_page() as (page, _, _):
        page.goto(other)
        assert page.evaluate(ATTEMPTS, url) == [False, False] and api(f"{url}/api", "flows/filter") == []
        page.goto(f"{url}/api/health")
        assert page.evaluate(ATTEMPTS, url) == [True, True]


def test_only_this_machines_names_are_answered(url):
    def status(host):
        return httpx.get(f"{url}/api/health", headers={"Host": host}, trust_env=False).status_code

    assert [status(host) for host in ("localhost:8080", "rebound.test", "localhost.rebound.test")] == [200, 403, 403]


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("bash"), reason="only root can act as another user")
def test_another_user_of_the_machine_is_not_answered(url):
    port = url.rpartition(":")[2]
    ask = (
        rf"exec 3<>/dev/tcp/127.0.0.1/{port}; printf 'GET /api/health HTTP/1.0\r\nHost: localhost\r\n\r\n' >&3; cat <&3"
    )
    owner, other = (
        subprocess.run(["bash", "-c", ask], user=x, cwd="/", capture_output=True).stdout for x in (0, 65534)
    )
    assert b"200 OK" in owner and other == b""


@pytest.mark.parametrize("is_owner", [is_owner_by_table, is_owner_by_process])
def test_a_connection_is_the_owners_only_while_it_is_open(is_owner):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            ends = client.getsockname(), server.getsockname()
            assert is_owner(*ends)
        assert not is_owner(*ends)
