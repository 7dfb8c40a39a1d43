"""HAProxy with the shipped configuration, in front of two real servers."""

import contextlib
import os
import re
import socket
import socketserver
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, Client, Server, free_port, user, wait_until

CONFIG = (ROOT / "deploy/haproxy/haproxy.cfg").read_text()
HOSTS = ["127.0.0.2", "127.0.0.3"]
SHAPES = [
    lambda text: text,
    lambda text: {"title": "T", "text": text},
    lambda text: {"data": text},
    lambda text: {"data": {"snippet": text}},
]


class Names(socketserver.BaseRequestHandler):
    """Compose's DNS: any name has the servers' addresses."""

    def handle(self):
        query, connection = self.request
        question = query[12 : query.index(b"\0", 12) + 5]
        hosts = HOSTS if question[-4:-2] == b"\0\1" else []
        records = [struct.pack(">HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(host) for host in hosts]
        header = query[:2] + struct.pack(">HHHHH", 0x8180, 1, len(hosts), 0, 0)
        connection.sendto(header + question + b"".join(records), self.client_address)


class Fleet:
    def __init__(self, model):
        self.model, self.port = model, free_port()
        self.servers = [self.start(host) for host in HOSTS]

    def start(self, host):
        server = Server(self.model, "--host", host, "--port", self.port, "--drain-delay", 3)
        server.url = f"http://{host}:{self.port}"
        return server

    @contextlib.contextmanager
    def balancer(self, folder, config=CONFIG):
        (folder / "haproxy.cfg").write_text(config)
        with socketserver.UDPServer(("127.0.0.1", 0), Names) as names, open(folder / "log", "w") as log:
            threading.Thread(target=names.serve_forever, daemon=True).start()
            address = f"127.0.0.1:{free_port()}"
            dns = f"127.0.0.1:{names.server_address[1]}"
            environment = os.environ | {"LISTEN": address, "DNS_SERVER": dns, "SERVERS": f"servers:{self.port}"}
            command = ["haproxy", "-db", "-f", folder / "haproxy.cfg"]
            with subprocess.Popen(command, env=environment, stdout=log) as process:
                try:
                    wait_until(lambda: (folder / "log").read_text().count("is UP/READY") >= 2)
                    yield Client(f"http://{address}")
                finally:
                    process.kill()
                    names.shutdown()


@pytest.fixture(scope="module")
def fleet(checkpoint):
    fleet = Fleet(checkpoint("qwen3"))
    yield fleet
    for server in fleet.servers:
        server.__exit__()


def hits(front, name, vary=False):
    """Of 24 sets of documents, how many are found in the cache by their second question."""
    count = 0
    for number in range(24):
        documents = [
            SHAPES[number % 4](f'[{name}] “{number}”,\n"]{part}. ' * (1 + number % 3 * 12)) for part in range(3)
        ]
        if vary:
            front.headers["x-dsas-affinity"] = f"user {number}"
        for turn in range(2):
            # HAProxy counts a request as load for a moment after its answer, and would pass its server over.
            time.sleep(0.05)
            first = [f"Turn {turn}."] if vary else []
            reply = front.chat(
                messages=user(f"Question {turn}?"),
                documents=first + documents,
                max_tokens=1,
                cache_salt=f"{name}{number}",
            )
        count += reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    return count


def test_the_same_documents_reach_the_same_cache(fleet, tmp_path):
    with fleet.balancer(tmp_path) as front:
        assert hits(front, "hashed") == 24
        assert all(server.metric("dsas_steering_total") >= 8 for server in fleet.servers)
        assert hits(front, "by header", vary=True) == 24
    with fleet.balancer(tmp_path, re.sub("balance hash .*", "balance roundrobin", CONFIG)) as front:
        assert hits(front, "control") == 0


def test_a_stream_is_not_buffered_and_leaving_cancels_it(fleet, tmp_path):
    with fleet.balancer(tmp_path) as front:
        chunks = front.stream(messages=user("Go"), max_tokens=4000, ignore_eos=True, n=16)
        next(chunks)
        chunks.close()
        wait_until(lambda: sum(server.metric('dsas_requests_total{outcome="cancelled"') for server in fleet.servers))


def test_a_rolling_restart_under_load_fails_no_request(fleet, tmp_path):
    done = threading.Event()

    def client(number):
        answered = 0
        while not done.wait(0.02):
            request = {"messages": user("Go"), "documents": [f"{number} {answered}", "b"], "max_tokens": 20}
            # One client's requests are too large for HAProxy to send again.
            chunks = list(front.stream(**request, padding=" " * (600_000 if number == 0 else 0)))
            answered += chunks[-1]["choices"][0]["finish_reason"] is not None
        return answered

    with fleet.balancer(tmp_path) as front, ThreadPoolExecutor() as pool:
        clients = [pool.submit(client, number) for number in range(4)]
        try:
            for index, host in enumerate(HOSTS):
                with fleet.servers[index] as old:
                    old.process.terminate()
                    assert old.process.wait(60) == 0
                fleet.servers[index] = new = fleet.start(host)
                wait_until(lambda new=new: new.metric('dsas_requests_total{outcome="ok"') > 3)
        finally:
            done.set()
        assert all(client.result() > 5 for client in clients)
