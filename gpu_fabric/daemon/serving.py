"""Running a loop until SIGTERM, beside /healthz, /readyz and /metrics."""

import signal
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Protocol

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

_STALLED_SECONDS = 900


class Loop(Protocol):
    @property
    def ready(self) -> bool: ...
    def run(self, heartbeat: Callable[[], None]) -> None: ...
    def stop(self) -> None: ...


class ProbeServer(socketserver.ThreadingTCPServer):
    """The HTTP server for a loop's probes and metrics. Raises OSError if it cannot listen on the address."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, loop: Loop, registry: CollectorRegistry) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.loop = loop
        self.registry = registry
        self.last_heartbeat = time.monotonic()
        super().__init__((host, port), _Handler)

    def run(self) -> None:
        """Runs the loop here, and returns once a signal has stopped it."""
        for number in (signal.SIGTERM, signal.SIGINT):
            # From a thread, because the handler may have interrupted the holder of a lock that `stop` needs.
            signal.signal(number, lambda *_: threading.Thread(target=self.loop.stop).start())
        threading.Thread(target=self.serve_forever, args=(3600,), name="http", daemon=True).start()
        self.loop.run(self._beat)

    def _beat(self) -> None:
        self.last_heartbeat = time.monotonic()


class _Handler(BaseHTTPRequestHandler):
    server: ProbeServer
    timeout = 10

    def do_GET(self) -> None:
        checks = {
            "/healthz": time.monotonic() - self.server.last_heartbeat < _STALLED_SECONDS,
            "/readyz": self.server.loop.ready,
        }
        if self.path == "/metrics":
            self._answer(200, generate_latest(self.server.registry), CONTENT_TYPE_LATEST)
        elif self.path in checks:
            self._answer(*((200, b"ok\n") if checks[self.path] else (503, b"not yet\n")))
        else:
            self._answer(404, b"try /healthz, /readyz or /metrics\n")

    def log_message(self, *_: object) -> None:
        """Probes would drown the log."""

    def _answer(self, code: int, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(code)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
