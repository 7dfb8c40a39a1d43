"""A Hugging Face hub on loopback, with one gated model, whose responses a test can disturb."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

MODEL_ID = "acme/tiny"
TOKEN = "hub-token"


@dataclass
class Request:
    method: str
    name: str
    offset: int
    authorization: str | None
    time: float


@dataclass
class Response:
    # 0 drops the connection without a reply.
    status: int
    headers: dict[str, object]
    body: bytes = b""


class Handler(BaseHTTPRequestHandler):
    server: "MockHub"

    def do_GET(self) -> None:
        model_id, _, path = self.path.lstrip("/").partition("/resolve/")
        revision, _, name = path.partition("/")
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        request = Request(self.command, name, offset, self.headers["Authorization"], time.monotonic())
        self.server.requests.append(request)
        response = self.server.build_response(request, model_id, unquote(revision))
        self.server.disturb(request, response)
        if response.status:
            self.send_response(response.status)
            for header, value in response.headers.items():
                self.send_header(header, str(value))
            self.end_headers()
            self.wfile.write(response.body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        pass


class MockHub(ThreadingHTTPServer):
    def __init__(self, directory: Path, home: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {"a" * 40: directory}
        self.references = {"main": "a" * 40}
        self.token: str | None = TOKEN
        self.requests: list[Request] = []
        self.disturb: Callable[[Request, Response], None] = lambda *_: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_TOKEN": TOKEN, "HF_HUB_CACHE": ""}
        self.cache_directory = home / "hub" / f"models--{MODEL_ID.replace('/', '--')}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def build_response(self, request: Request, model_id: str, revision: str) -> Response:
        commit = self.references.get(revision, revision)
        if self.token and request.authorization != f"Bearer {self.token}":
            return Response(401, {})
        if commit not in self.commits:
            return Response(404, {"X-Error-Code": "RevisionNotFound"})
        path = self.commits[commit] / request.name
        if model_id != MODEL_ID or not path.is_file():
            return Response(404, {})
        content = path.read_bytes()
        is_large = path.suffix in (".safetensors", ".gguf")
        etag = (sha256(content) if is_large else sha1(b"blob %d\0%s" % (len(content), content))).hexdigest()
        body = content[request.offset :]
        headers: dict[str, object] = {"ETag": f'"{etag}"', "X-Repo-Commit": commit, "Content-Length": len(body)}
        return Response(206 if request.offset else 200, headers, body)
