"""A stand-in for the Hugging Face Hub, with the documented routes that list and serve files."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee".ljust(40, "0")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/tree/(\w+)/?", path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/(\w+)/(.+)", path)
        files = self.server.repositories.get(match[1]) if match else None
        if files is None:
            return self._answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        if match[2] not in ("main", COMMIT):
            return self._answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if listing:
            entries = [
                {"type": "file", "path": name, "size": len(x), "oid": sha256(x).hexdigest()[:40]}
                for name, x in files.items()
            ]
            return self._answer(200, json.dumps(entries).encode(), {})
        headers = {"X-Repo-Commit": COMMIT}
        if (content := files.get(match[3])) is None:
            return self._answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        return self._answer(200, content, headers | {"ETag": f'"{sha256(content).hexdigest()}"'})

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def hub(repositories):
    """Yield the address of a Hub that has `repositories`: by name, each file's bytes by path."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories = repositories
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
