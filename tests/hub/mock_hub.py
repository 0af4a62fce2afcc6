"""A Hugging Face Hub on loopback, with a storage server of its own for the large files."""

import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Request(NamedTuple):
    server: str
    method: str
    path: str
    authorization: str | None
    range: str | None


def is_large(name):
    return name.endswith(".safetensors")


def etag_of(name, data):
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, headers=None, body=b"", cut_after=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut_after])
            self.close_connection = cut_after is not None

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        side = "hub" if self.server is hub.front else "storage"
        hub.requests.append(
            Request(side, self.command, path, self.headers["Authorization"], self.headers["Range"])
        )
        if side == "storage":
            return self.send_large(hub, path)
        if hub.refusals:
            return self.answer(*hub.refusals.pop(0))
        if "/resolve/" not in path:
            return self.answer(404)
        owner, name, _, revision, file = path.removeprefix("/moved").split("/", 5)[1:]
        model = f"{owner}/{name}"
        if model not in hub.models:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if hub.gate and self.headers["Authorization"] != f"Bearer {hub.gate}":
            status = 403 if self.headers["Authorization"] else 401
            return self.answer(status, {"X-Error-Code": "GatedRepo"})
        commit = hub.heads[model] if revision == "main" else revision
        if commit not in hub.models[model]:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": commit}
        data = hub.models[model][commit].get(file)
        if data is None:
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        etag = f'"{etag_of(file, data)}"'
        if is_large(file):
            headers |= {"X-Linked-Etag": etag, "X-Linked-Size": len(data)}
            headers["Location"] = f"{hub.storage_url}/{model}/{commit}/{file}?signature=1"
            return self.answer(302, headers | hub.overrides)
        if not path.startswith("/moved"):
            return self.answer(307, {"Location": "/moved" + urlsplit(self.path).path})
        self.answer(200, headers | {"ETag": "W/" + etag} | hub.overrides, hub.damaged(file, data))

    def send_large(self, hub, path):
        owner, name, commit, file = path.split("/", 4)[1:]
        data = hub.damaged(file, hub.models[f"{owner}/{name}"][commit][file])
        status, headers = 200, {"ETag": '"' + "0" * 64 + '"'}
        if self.headers["Range"] and hub.takes_ranges:
            first = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            headers["Content-Range"] = f"bytes {first}-{len(data) - 1}/{len(data)}"
            status, data = 206, data[first:]
        time.sleep(hub.delay_s)
        self.answer(status, headers, data, hub.cuts.pop(0) if hub.cuts else None)

    def do_HEAD(self):
        self.do_GET()


class MockHub:
    def __init__(self):
        self.models = {}  # The files of each commit of each id.
        self.heads = {}
        self.requests = []
        self.refusals = []  # (status, headers) for the next requests.
        self.cuts = []  # After how many bytes the next large downloads break.
        self.damage = set()  # Files whose last byte is wrong.
        self.overrides = {}  # Headers that describe a file.
        self.gate = None  # The token that has access.
        self.takes_ranges = True
        self.delay_s = 0
        self.front, self.storage = self.serve(), self.serve()
        self.url = f"http://127.0.0.1:{self.front.server_port}"
        self.storage_url = f"http://localhost:{self.storage.server_port}"

    def serve(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub = self
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server

    def close(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def publish(self, model, files):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.models.setdefault(model, {})[commit] = files
        self.heads[model] = commit
        return commit

    def damaged(self, name, data):
        return data[:-1] + bytes([data[-1] ^ 1]) if name in self.damage else data

    def downloads(self):
        return [request for request in self.requests if request.server == "storage"]
