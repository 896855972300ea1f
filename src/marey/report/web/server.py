"""The server of `marey view`. It reads no file on request, and answers only its own page."""

from __future__ import annotations

import errno
import re
import secrets
import socket

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from marey.report.web.document import document
from marey.report.web.plain import encode
from marey.report.web.routes import ROUTES, Query, StaleError
from marey.report.web.snapshot import Viewed
from marey.trace.errors import TraceError

_LOOPBACK = "127.0.0.1"
# Any port, since a tunnel's may differ. Another name means that a foreign page's DNS points here.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_LONGEST_REQUEST = 1 << 20  # A selection can name thousands of tracks.


def listen(port: int) -> socket.socket:
    """On any free port if that one is taken. Raises OSError."""
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        listener = socket.create_server((_LOOPBACK, 0))
    # Connections inherit this. Without it, a short answer can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _reply(body: bytes | str, kind: str = "text/plain", status: int = 200) -> Response:
    data = body.encode(errors="replace") if isinstance(body, str) else body
    return Response(data, status, _HEADERS, kind)


class Server:
    def __init__(self, listener: socket.socket, viewed: Viewed, title: str) -> None:
        self._listener, self._viewed, self._title = listener, viewed, title
        self._token = secrets.token_urlsafe(18)
        self.url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}/{self._token}/"

    def _answer(self, request: Request) -> Response:
        if not _OWN_HOST.fullmatch(request.headers.get("host", "")):
            return _reply("marey answers only as 127.0.0.1 or localhost.", status=403)
        token, slash, route = request.path_params["path"].partition("/")
        if not secrets.compare_digest(token.encode(errors="replace"), self._token.encode()):
            return _reply("Open the whole address that `marey view` printed.", status=403)
        if not slash:
            return Response(None, 308, {**_HEADERS, "Location": f"{token}/"})
        if not route:
            return _reply(document(self._title, {}), "text/html")
        if route not in ROUTES:
            return _reply("There is no such page.", status=404)
        try:
            answer = ROUTES[route](Query(self._viewed, self._title, request.query_params))
        except StaleError:
            return _reply("The trace has been read again since.", status=409)
        except (TraceError, OSError) as error:
            return _reply(f"The trace could not be read: {error}", status=503)
        except (ValueError, LookupError) as error:
            return _reply(f"This cannot be answered: {error}.", status=400)
        if isinstance(answer, bytes):
            return _reply(answer, "application/octet-stream")
        return _reply(encode(answer), "application/json")

    def run(self) -> None:
        """Until a signal ends it."""
        config = uvicorn.Config(
            Starlette(routes=[Route("/{path:path}", self._answer)]),
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            http="h11",
            h11_max_incomplete_event_size=_LONGEST_REQUEST,
            timeout_graceful_shutdown=1,
        )
        uvicorn.Server(config).run([self._listener])
