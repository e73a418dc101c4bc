"""Liveness and readiness probes over HTTP."""

import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from paceq.errors import InvalidInput


@contextmanager
def serve_probes(address: str, probes: dict[str, Callable[[], bool]]) -> Iterator[int]:
    """Answer each path with 200 if its probe is true and 503 if not, until the block ends. Yields the port.

    `address` is `HOST:PORT`, or just a port on loopback.
    """
    found = re.fullmatch(r"(?:\[?([\w.:%-]+)\]?:)?(\d{1,5})", address, re.ASCII)
    if not found or int(found[2]) > 65535:
        raise InvalidInput(f"--health {address!r} is not an address; write it like 127.0.0.1:8080 or 0.0.0.0:8080")
    host = found[1] or "127.0.0.1"

    class ProbeHandler(BaseHTTPRequestHandler):
        timeout = 5  # Seconds that a client may take to send its request.

        def do_GET(self) -> None:
            probe = probes.get(self.path.partition("?")[0])
            self.send_response(404 if probe is None else 200 if probe() else 503)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *_: object) -> None:
            pass

    class ProbeServer(ThreadingTCPServer):  # This is no HTTPServer, which would wait for DNS to tell it its own name.
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, *_: object) -> None:
            """Log nothing, since probing clients often hang up early."""

    try:
        server = ProbeServer((host, int(found[2])), ProbeHandler)
    except OSError as error:
        raise InvalidInput(f"--health cannot listen on {address}: {error.strerror}; choose another address") from None
    with server:
        threading.Thread(target=server.serve_forever, name="paceq-health", daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
