"""Prefect's server, answering only its owner: whoever can create a deployment can run any command.

Its argument is the port. Other users of the machine are known by who owns the connection, so workers need no password.
Web pages connect as the owner, and are known by the headers that a browser sets.
"""

import asyncio
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from socket import inet_aton
from typing import Any

import psutil
import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose
from uvicorn.protocols.http.h11_impl import H11Protocol

OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # any port, for an SSH tunnel
ESTABLISHED = "01"  # a closed socket's owner reads as root

Address = tuple[str, int]


def same_origin_only(app: ASGIApp) -> ASGIApp:
    """Another host name is a page that has pointed its own at this machine."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(raw=scope.get("headers", []))
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if scope["type"] == "lifespan" or (OWN_HOST.fullmatch(host) and origin in (None, f"http://{host}")):
            return await app(scope, receive, send)
        refusal = PlainTextResponse("This server answers only its own pages, at 127.0.0.1 or localhost.", 403)
        return await (refusal if scope["type"] == "http" else WebSocketClose())(scope, receive, send)

    return guarded


def is_owner_by_table(client: Address, server: Address) -> bool:
    """Linux lists each socket with its user. Root is let in, since nothing could keep it out."""
    ends = [f"{int.from_bytes(inet_aton(ip), sys.byteorder):08X}:{port:04X}" for ip, port in (client, server)]
    rows = (line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:])
    own = (row for row in rows if row[3] == ESTABLISHED and row[1].endswith(ends[0]) and row[2].endswith(ends[1]))
    return any(int(row[7]) in (os.geteuid(), 0) for row in own)


def is_owner_by_process(client: Address, server: Address) -> bool:
    """Slower, for other systems."""
    user = psutil.Process().username()
    processes = (each.info for each in psutil.process_iter(["username", "net_connections"]))
    connections = (x for each in processes if each["username"] == user for x in each["net_connections"] or ())
    return any((x.laddr, x.raddr) == (client, server) for x in connections)


is_owner: Callable[[Address, Address], bool] = is_owner_by_table if sys.platform == "linux" else is_owner_by_process


class OwnerOnly(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        ends: list[Any] = [transport.get_extra_info(name) for name in ("peername", "sockname")]
        if not (all(ends) and is_owner(*ends)):
            transport.abort()


def serve(app: ASGIApp, port: int) -> None:
    uvicorn.run(
        same_origin_only(app),
        host="127.0.0.1",
        port=port,
        http=OwnerOnly,
        headers=[("Content-Security-Policy", "frame-ancestors 'self'")],  # a page that framed the UI could steal clicks
        log_level="error",
        lifespan="on",
    )


if __name__ == "__main__":
    from prefect.server.api.server import create_app

    serve(create_app(), int(sys.argv[1]))
