"""A stand-in for the parts of the Hub's HTTP API that list, download and commit small files."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO, COMMIT = "team/cache", "0" * 40


class Handler(BaseHTTPRequestHandler):
    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_GET(self):
        url, files = urlsplit(self.path), self.server.files
        path = unquote(url.path)
        if (name := path.removeprefix(f"/{REPO}/resolve/main/").removeprefix(f"/{REPO}/resolve/{COMMIT}/")) in files:
            return self.reply(files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"', X_Repo_Commit=COMMIT)
        folder = path.removeprefix(f"/api/models/{REPO}/tree/main").strip("/")
        prefix = f"{folder}/" if folder else ""
        below = [name for name in files if name.startswith(prefix)]
        if (folder and not below) or not self.server.lists:
            return self.reply({}, 404, X_Error_Code="EntryNotFound")
        if "recursive=true" not in url.query.lower():
            below = {prefix + name.removeprefix(prefix).partition("/")[0] for name in below}
        return self.reply(
            [
                {"type": "file" if name in files else "directory", "path": name, "oid": COMMIT, "size": 0}
                for name in sorted(below)
            ]
        )

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "/preupload/" in self.path:
            return self.reply(
                {
                    "files": [
                        {"path": one["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for one in json.loads(body)["files"]
                    ]
                }
            )
        added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        self.server.files |= {one["path"]: base64.b64decode(one["content"]) for one in added}
        return self.reply({"commitUrl": f"{REPO}/commit/{COMMIT}", "commitOid": COMMIT})

    def log_message(self, *_):
        """Silent."""


@contextmanager
def serving(lists=True):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.lists, server.url = {}, lists, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
