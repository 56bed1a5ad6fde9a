"""A real HTTP server with MLCommons' layout, on the loopback interface. As a script, it serves the given folder."""

import hashlib
import re
import sys
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote


class Mirror(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.url = Path(root), f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # Each has the path and the headers.
        self.sent = defaultdict(int)  # The bytes of each file's answers, by its name.
        self.takes_ranges = True
        self.intercept = lambda handler: False  # It returns true if it has answered the request itself.

    def publish(self, name, files, base=None):
        """Serve `files`, which maps paths to contents, as the list `name`."""
        for path, content in files.items():
            (target := self.root / "files" / name / path).parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        (self.root / "metadata").mkdir(exist_ok=True)
        lines = (f"{hashlib.md5(content).hexdigest()}  {path}\n" for path, content in files.items())
        (self.root / f"metadata/{name}.md5").write_text("".join(lines))
        (self.root / f"metadata/{name}.uri").write_text(f"{base or self.url}/files/{name}\n")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.server.requests.append((self.path, dict(self.headers)))
        if not self.server.intercept(self):
            self.send_file()

    @property
    def wants_content(self):
        """Whether this is a download, and not a request for a list or a size."""
        return self.path.startswith("/files/") and self.headers["Range"] != "bytes=0-0"

    def reply(self, status, headers=None, size=0):
        self.send_response(status)
        for name, value in {"Content-Length": size, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        return True

    def send_file(self, headers=None, drop_after=None, ranges=True):
        path = self.server.root / unquote(self.path).lstrip("/")
        if ".." in path.parts or not path.is_file():
            return self.reply(404)
        start, count, status, headers = 0, path.stat().st_size, 200, dict(headers or {})
        if (
            ranges
            and self.server.takes_ranges
            and (asked := re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""))
        ):
            start, last, status = int(asked[1]), min(int(asked[2]), count - 1), 206
            headers["Content-Range"], count = f"bytes {start}-{last}/{count}", last + 1 - start
        self.reply(status, headers, count)
        if drop_after is not None and drop_after < count:
            count, self.close_connection = drop_after, True
        self.server.sent[path.name] += count
        if count:
            with path.open("rb") as file:
                self.connection.sendfile(file, start, count)
        return True

    def log_message(self, *_):
        pass


@contextmanager
def serving(root):
    with Mirror(root) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    mirror = Mirror(sys.argv[1])
    print(mirror.url, flush=True)
    mirror.serve_forever()
