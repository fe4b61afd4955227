"""A fake of the Cloud Storage JSON API on the loopback interface.

It supports the requests of ArrayRecord, TensorStore, gcsfs and the Google client library.
"""

import base64
import email
import hashlib
import itertools
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

from tests.helpers.loopback import serve_http

BUCKET_NAME = "team"
_ROUTE_PATTERN = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?(.*)")
_TIMESTAMP = "2025-01-01T00:00:00.000Z"


class _Response(NamedTuple):
    status: int
    content: bytes | dict
    """A dict is sent as JSON."""
    headers: dict | None = None


class FakeBucket:
    """The in-memory state of the only bucket, gs://team."""

    def __init__(self):
        self.url = ""
        self.objects = {}
        self.is_forbidden = False
        self._generations = {}
        self._id_counter = itertools.count(1)
        self._resumable_uploads = {}

    @property
    def environment(self):
        """Variables that direct every client here, not to real credentials or metadata servers."""
        address = self.url.removeprefix("http://")
        return {
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": self.url,
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "FSSPEC_GCS_TOKEN": "anon",
            "GOOGLE_APPLICATION_CREDENTIALS": "no-such-file",
            "GCE_METADATA_HOST": address,
            "GCE_METADATA_IP": address,
            "GCE_METADATA_ROOT": address,
        }

    def put_object(self, name, content):
        """Store `content` as a new generation of the object `name`, and return the response."""
        self.objects[name] = content
        self._generations[name] = next(self._id_counter)
        return _Response(200, self._get_metadata(name))

    def handle_request(self, method, path, headers, body):
        """Apply one HTTP request to the bucket, and return the response."""
        if self.is_forbidden:
            return _create_error(403, "the caller has no access")
        url = urlsplit(path)
        route = _ROUTE_PATTERN.fullmatch(url.path)
        if not route or route[1] != BUCKET_NAME:
            return _create_error(404, "the bucket does not exist")
        _, objects_segment, object_path = route.groups()
        query = dict(parse_qsl(url.query))
        if not objects_segment:
            return _Response(200, {"kind": "storage#bucket", "name": BUCKET_NAME})
        if url.path.startswith("/upload"):
            return self._upload_object(query, headers, body)
        if not object_path:
            return self._list_objects(query)

        name, _, destination = map(unquote, object_path.partition("/moveTo/o/"))
        if name not in self.objects:
            return _create_error(404, "no such object")
        if error_response := self._check_preconditions(name, query, method):
            return error_response
        if destination:
            del self._generations[name]
            return self.put_object(destination, self.objects.pop(name))
        if method == "DELETE":
            del self.objects[name], self._generations[name]
            return _Response(204, b"")
        if query.get("alt") == "media":
            return self._read_object(name, headers)
        return _Response(200, self._get_metadata(name))

    def _check_preconditions(self, name, query, method="POST"):
        """Return the response to a failed generation precondition in `query`, or None."""
        generation = str(self._generations.get(name, 0))
        if query.get("ifGenerationMatch", generation) != generation:
            return _create_error(412, "the generation differs")
        if query.get("ifGenerationNotMatch") != generation:
            return None
        if method == "GET":
            return _Response(304, b"")
        return _create_error(412, "the generation is the same")

    def _get_metadata(self, name):
        content = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": BUCKET_NAME,
            "name": name,
            "size": str(len(content)),
            "generation": str(self._generations[name]),
            "metageneration": "1",
            "updated": _TIMESTAMP,
            "timeCreated": _TIMESTAMP,
            "crc32c": base64.b64encode(google_crc32c.Checksum(content).digest()).decode(),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
        }

    def _list_objects(self, query):
        prefix = query.get("prefix", "")
        items = []
        directories = set()
        for name in sorted(self.objects):
            if name.startswith(prefix) and query.get("startOffset", "") <= name:
                first_segment, separator, _ = name.removeprefix(prefix).partition("/")
                if separator and query.get("delimiter"):
                    directories.add(f"{prefix}{first_segment}/")
                elif name < query.get("endOffset", "\U0010ffff"):
                    items.append(self._get_metadata(name))
        listing = {"kind": "storage#objects", "items": items, "prefixes": sorted(directories)}
        return _Response(200, listing)

    def _read_object(self, name, headers):
        content = self.objects[name]
        response_headers = {"x-goog-generation": self._generations[name]}
        byte_range = re.fullmatch(r"bytes=(\d*)-(\d*)", headers.get("Range", ""))
        if not byte_range:
            return _Response(200, content, response_headers)
        first, last = byte_range.groups()
        start = int(first) if first else max(len(content) - int(last), 0)
        stop = int(last) + 1 if first and last else None
        chunk = content[start:stop]
        if not chunk:
            return _create_error(416, "the range is not in the object")
        response_headers["Content-Range"] = f"bytes {start}-{start + len(chunk) - 1}/{len(content)}"
        return _Response(206, chunk, response_headers)

    def _upload_object(self, query, headers, body):
        if upload_id := query.get("upload_id"):
            query, chunks = self._resumable_uploads[upload_id]
            chunks.append(body)
            body = b"".join(chunks)
            if headers["Content-Range"].endswith("/*"):
                return _Response(308, b"", {"Range": f"bytes=0-{len(body) - 1}"})
        elif query["uploadType"] == "resumable":
            upload_id = str(next(self._id_counter))
            metadata = json.loads(body) if body else {}
            self._resumable_uploads[upload_id] = metadata | query, []
            upload_url = f"{self.url}/upload/storage/v1/b/{BUCKET_NAME}/o?upload_id={upload_id}"
            return _Response(200, {}, {"Location": upload_url})
        elif query["uploadType"] == "multipart":
            mime_header = f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode()
            parts = email.message_from_bytes(mime_header + body).get_payload()
            metadata_json, body = (part.get_payload(decode=True) for part in parts)
            query = json.loads(metadata_json) | query
        if error_response := self._check_preconditions(query["name"], query):
            return error_response
        return self.put_object(query["name"], body)


def _create_error(status, message):
    return _Response(status, {"error": {"code": status, "message": message}})


@contextmanager
def serve_bucket():
    """Start a server for an empty `FakeBucket`, and yield the bucket."""
    bucket = FakeBucket()
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            content_length = int(self.headers.get("Content-Length", 0))
            body = self.rfile.read(content_length)
            if len(body) < content_length:  # the client was killed, and uploads are atomic
                return
            with lock:
                status, content, headers = bucket.handle_request(
                    self.command, self.path, self.headers, body
                )
            with suppress(ConnectionError):  # a reader disconnects once it has its record
                self.send_response(status)
                if isinstance(content, dict):
                    content = json.dumps(content).encode()
                    self.send_header("Content-Type", "application/json")
                if headers:
                    for name, value in headers.items():
                        self.send_header(name, value)
                self.send_header("Content-Length", len(content))
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_DELETE = forward_request

    with serve_http(Handler) as bucket.url:
        yield bucket
