"""A stand-in for the Hugging Face Hub on loopback, which serves one folder as `lab/scans`."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

COMMIT = "c0ffee00" * 5


@contextmanager
def serving(folder, fetched=None):
    """Yields the address for HF_ENDPOINT, and adds each downloaded file's name to `fetched`."""

    def entry(path):
        content = path.read_bytes() if path.is_file() else b""
        return {
            "type": "file" if path.is_file() else "directory",
            "path": path.relative_to(folder).as_posix(),
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlparse(self.path)
            route = unquote(url.path)
            if re.fullmatch(r"/api/datasets/lab/scans(/revision/\w+)?", route):
                self.send_json({"id": "lab/scans", "sha": COMMIT})
            elif match := re.fullmatch(r"/api/datasets/lab/scans/tree/\w+/?(.*)", route):
                pattern = "**/*" if "recursive=true" in url.query.lower() else "*"
                self.send_json([entry(path) for path in (folder / match[1]).glob(pattern)])
            elif match := re.fullmatch(r"/datasets/lab/scans/resolve/\w+/(.+)", route):
                self.send_file(folder / match[1])
            else:
                self.send(404, b"", {"X-Error-Code": "RepoNotFound"})

        do_HEAD = do_GET

        def do_POST(self):  # asks about paths
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_json([entry(folder / p) for p in form["paths"] if (folder / p).exists()])

        def send_file(self, path):
            headers = {"X-Repo-Commit": COMMIT}
            if not path.is_file():
                return self.send(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
            content, status = path.read_bytes(), 200
            if fetched is not None and self.command == "GET":
                fetched.append(path.name)
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                content, status = content[int(span[1]) : int(span[2]) + 1], 206
            return self.send(status, content, headers | {"ETag": entry(path)["oid"]})

        def send_json(self, value):
            self.send(200, json.dumps(value).encode(), {})

        def send(self, status, content, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
