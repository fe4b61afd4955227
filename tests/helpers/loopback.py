"""An HTTP file server on the loopback interface that replaces the hosts of pretrained weights."""

import hashlib
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_POLL_INTERVAL_SECONDS = 0.01


@dataclass
class FileServer:
    """The state of a running file server, which tests read and modify."""

    url: str = ""
    files: dict[str, bytes] = field(default_factory=dict)
    """The content of each file, by URL path."""
    downloads: list[str] = field(default_factory=list)
    """The URL path of each GET request so far."""
    truncate_responses: bool = False
    """Whether to close the connection halfway through each file."""


@contextmanager
def serve_http(handler_class):
    """Serve `handler_class` on a free loopback port without request logging, and yield the URL."""

    class SilentHandler(handler_class):
        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256  # TensorStore opens many connections at once

    with Server(("127.0.0.1", 0), SilentHandler) as server:
        thread = threading.Thread(
            target=server.serve_forever, args=[_POLL_INTERVAL_SECONDS], daemon=True
        )
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def serve_files():
    """Start a file server with no files, and yield its `FileServer`."""
    server = FileServer()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = server.files.get(self.path, b"")
            self.send_response(200 if self.path in server.files else 404)
            self.send_header("Content-Length", str(len(content)))
            # The Hugging Face client requires these two headers.
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()
            return content

        def do_GET(self):
            server.downloads.append(self.path)
            content = self.do_HEAD()
            self.wfile.write(content[: len(content) // 2] if server.truncate_responses else content)

    with serve_http(Handler) as server.url:
        yield server
