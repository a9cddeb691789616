"""The agent's HTTP endpoints."""

import socket
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

# Each gives a status, a content type and a body.
Routes = Mapping[str, Callable[[], tuple[int, str, bytes]]]


def make_server(routes: Routes, *, host: str, port: int) -> ThreadingTCPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            route = routes.get(self.path.partition("?")[0])
            status, kind, body = route() if route else (404, "text/plain", f"Try {', '.join(routes)}\n".encode())
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes would fill the log."""

    class Server(ThreadingTCPServer):
        # A pod's address may be of either family.
        address_family = (
            socket.AF_INET6 if ":" in host or (not host and socket.has_dualstack_ipv6()) else socket.AF_INET
        )
        allow_reuse_address = True
        daemon_threads = True
        request_queue_size = 64

    return Server((host, port), Handler)
