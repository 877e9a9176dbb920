"""An HTTP upstream on loopback that records what it gets and misbehaves on demand.

It runs in threads, so it serves async tests, blocking tests and other processes alike:

    with Upstream() as upstream:
        upstream.on("/orders", Reply(503), Reply(201, {"id": 7}))   # in turn; the last repeats
        upstream.on("/echo", lambda request: Reply(200, request.json))
        ...
        assert upstream.last.path == "/orders"
"""

import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from tests.support.ports import unused_port


@dataclass
class Reply:
    status: int = 200
    body: object = b""  # bytes as they are, a str as text/plain, anything else as JSON
    headers: dict = field(default_factory=dict)


DROP = object()  # record the request, then close the socket without a word
HANG = object()  # record the request, and never answer


@dataclass
class Received:
    method: str
    target: str  # the path and the query, as they were on the wire
    headers: Message
    body: bytes
    port: int  # the client's, which tells connections apart

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    @property
    def json(self):
        return json.loads(self.body)


class Upstream(ThreadingHTTPServer):
    """A path with no script of its own answers 200 with `{"ok": true}`."""

    request_queue_size = 512
    daemon_threads = False

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []
        self.stopping = threading.Event()
        self._scripts = {}
        self._connections = []
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self.serve_forever, args=(0.005,))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    @property
    def last(self):
        return self.requests[-1]

    def on(self, path, *replies):
        """Each reply is a `Reply`, `DROP`, `HANG`, or a function from the request to one."""
        self._scripts[path] = list(replies)

    def answer(self, request):
        with self._lock:
            self.requests.append(request)
            script = self._scripts.get(request.path) or [Reply(200, {"ok": True})]
            reply = script.pop(0) if len(script) > 1 else script[0]
        return reply(request) if callable(reply) else reply

    def process_request(self, request, client_address):
        self._connections.append(request)
        super().process_request(request, client_address)


def closed_url():
    """A loopback URL on which nothing listens."""
    return f"http://127.0.0.1:{unused_port()}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._serve
        raise AttributeError(name)

    def handle(self):
        with suppress(OSError):  # a client that gave up
            super().handle()

    def log_message(self, *_):
        pass

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        target = self.requestline.split()[1]
        reply = self.server.answer(
            Received(self.command, target, self.headers, body, self.client_address[1])
        )
        if reply is HANG:
            self.server.stopping.wait()
        if reply is HANG or reply is DROP:
            self.close_connection = True
            return
        content, headers = reply.body, {}
        if isinstance(content, str):
            content, headers = content.encode(), {"Content-Type": "text/plain; charset=utf-8"}
        elif not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
        self.send_response(reply.status)
        for name, value in (headers | {"Content-Length": len(content)} | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)
