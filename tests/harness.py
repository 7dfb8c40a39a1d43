"""Starts the server and calls it. Uses only the standard library, so it also runs where nothing can be installed."""

import json
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("TEST_BINARY", str(ROOT / "target/release/dsas"))
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "/v1/chat/completions"
EXAMPLE = json.loads((ROOT / "tests/reference/example-request.json").read_text())

Json = dict[str, Any]


def user(text: str) -> list[Json]:
    return [{"role": "user", "content": text}]


def wait_until(holds: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s")
        time.sleep(0.02)


def failure(*flags: object, env: dict[str, str] | None = None, prefix: Sequence[str] = ()) -> str:
    """The one line with which `dsas serve` refuses to start."""
    command = [*prefix, BINARY, "serve", *map(str, flags)]
    environment = {**os.environ, "DSAS_PORT": "0", **(env or {})}
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def dsas(*words: object, stdin: bytes = b"", status: int = 0) -> tuple[str, str]:
    """Runs a command that ends with `status`, and returns its output and its errors."""
    environment = {"DSAS_CACHE_SIZE": "512MiB", **os.environ}
    result = subprocess.run([BINARY, *map(str, words)], input=stdin, capture_output=True, timeout=600, env=environment)
    assert result.returncode == status, result.stderr
    return result.stdout.decode(), result.stderr.decode()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@dataclass
class Reply:
    status: int
    headers: Message
    text: str

    @property
    def json(self) -> Any:
        return json.loads(self.text)


class Client:
    def __init__(self, url: str) -> None:
        self.url = url
        self.headers: dict[str, str] = {}

    def open(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> Any:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **self.headers, **(headers or {})}
        return urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers), timeout=1200)

    def call(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> Reply:
        try:
            response = self.open(path, body, headers)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Reply(response.status, response.headers, response.read().decode())

    def post(self, path: str, body: Json) -> Any:
        reply = self.call(path, body)
        if reply.status != 200:
            raise RuntimeError(f"{reply.status}: {reply.text}")
        return reply.json

    def chat(self, **body: Any) -> Any:
        return self.post(CHAT, {"temperature": 0, **body})

    def render(self, **body: Any) -> Any:
        return self.post(f"{CHAT}/render", body)

    def stream(self, path: str = CHAT, **body: Any) -> Iterator[Any]:
        with self.open(path, {"temperature": 0, **body, "stream": True}) as response:
            for line in response:
                if line == b"data: [DONE]\n":
                    return
                if line.startswith(b"data: "):
                    yield json.loads(line[6:].decode())
        raise RuntimeError("the stream ended without [DONE]")

    def metric(self, name: str) -> float:
        """The sum of the samples whose line starts with `name`."""
        lines = self.call("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


class Server(Client):
    """A `dsas serve` process on a free loopback port."""

    def __init__(
        self, model: object, *flags: object, env: dict[str, str] | None = None, ready: bool = True, binary: str = BINARY
    ) -> None:
        self.log_file = tempfile.NamedTemporaryFile("w+")
        command = [binary, "serve", "--model", str(model), "--log-format", "json", *map(str, flags)]
        environment = {"DSAS_CACHE_SIZE": "512MiB", **os.environ, "DSAS_PORT": "0", **(env or {})}
        self.process = subprocess.Popen(command, stdout=self.log_file, stderr=subprocess.STDOUT, env=environment)
        self.port = int(self.await_log(r'"listening","url":"http://[^"]+:(\d+)"')[1])
        super().__init__(f"http://127.0.0.1:{self.port}")
        if ready:
            self.await_log('"ready"')

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self.log_file.close()

    @property
    def log(self) -> str:
        return Path(self.log_file.name).read_text()

    def await_log(self, pattern: str) -> re.Match[str]:
        wait_until(lambda: re.search(pattern, self.log) or self.process.poll() is not None, 1200)
        found = re.search(pattern, self.log)
        if not found:
            raise RuntimeError(f"the server exited:\n{self.log}")
        return found

    def await_idle(self) -> None:
        busy = ["dsas_requests_in_flight", "vllm:num_requests", 'dsas_cache_pages{state="in_use"}']
        wait_until(lambda: not any(map(self.metric, busy)))

    def memory(self, field: str = "VmRSS") -> int:
        """A figure of the process's memory, in bytes. `VmHWM` is its peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.split(f"{field}:")[1].split()[0])
