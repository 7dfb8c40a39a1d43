"""A bounded soak on loopback: mixed, rude and malformed clients, then ten times the queue's size at once.

PYTHONPATH=tests python3 tests/load/soak.py [REQUESTS]
"""

import http.client
import json
import random
import resource
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness import CHAT, EXAMPLE, SMALL_MODEL, Json, Server, user

CLIENTS = 64
QUEUE = 256
MODES: list[Json] = [{"mode": "off"}, {}, {"ras": False}, {"beta": 0.3, "layer_fraction": 0.25}]
MALFORMED = [b"{", b"[]", b'{"messages": []}', b'{"messages": [{"role": "user"}], "dsas": {"beta": 9}}', b"\xff\xfe"]


def body(rng: random.Random) -> Json:
    """About 200 tokens, over one of 30 document sets."""
    documents = random.Random(rng.randrange(30)).sample(EXAMPLE["documents"], 3)
    fields = {"max_tokens": rng.randint(1, 6), "stream": rng.random() < 0.5, "n": rng.choice([1, 1, 1, 2])}
    return {
        "messages": user(f"What of item {rng.randrange(99)}?"),
        "documents": documents,
        "dsas": rng.choice(MODES),
    } | fields


def act(port: int, seed: int) -> str:
    """Plays one client. A hang ends in a timeout, which fails the soak."""
    rng = random.Random(seed)
    kind = rng.choices(["malformed", "disconnect", "whole"], [1, 2, 7])[0]
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    try:
        if kind == "disconnect":
            connection.request("POST", CHAT, json.dumps(body(rng) | {"max_tokens": 999, "ignore_eos": True}))
            time.sleep(rng.uniform(0, 12))
            return kind
        connection.request("POST", CHAT, rng.choice(MALFORMED) if kind == "malformed" else json.dumps(body(rng)))
        response = connection.getresponse()
        failed = response.status == 200 and b'"error"' in response.read()
        return f"{kind} {500 if failed else response.status}"
    finally:
        connection.close()


def timed(port: int, seed: int) -> tuple[int, float]:
    connection, start = http.client.HTTPConnection("127.0.0.1", port, timeout=600), time.monotonic()
    connection.request("POST", CHAT, json.dumps(body(random.Random(seed)) | {"stream": False}))
    status = connection.getresponse().status
    connection.close()
    return status, time.monotonic() - start


def main(requests: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Server(SMALL_MODEL, "--cache-size", "512MiB") as server:
        outcomes: Counter[str] = Counter()
        memory = []
        with ThreadPoolExecutor(CLIENTS) as pool:
            for done, outcome in enumerate(pool.map(lambda seed: act(server.port, seed), range(requests)), 1):
                outcomes[outcome] += 1
                if done % (requests // 10) == 0:
                    memory.append(server.memory())
                    print(done, dict(outcomes), f"{memory[-1] / 1e6:.0f} MB", flush=True)
        server.await_idle()
        assert set(outcomes) == {"malformed 400", "disconnect", "whole 200"}
        assert memory[-1] < 1.05 * memory[len(memory) // 2], "memory grew in the second half"

        with ThreadPoolExecutor(10 * QUEUE) as pool:
            replies = list(pool.map(lambda seed: timed(server.port, seed), range(10 * QUEUE)))
        server.await_idle()
        refusals = sorted(seconds for status, seconds in replies if status == 429)
        print(dict(Counter(status for status, _ in replies)), f"peak {server.memory('VmHWM') / 1e6:.0f} MB")
        print(f"429s: median {refusals[len(refusals) // 2]:.3f} s, slowest {refusals[-1]:.3f} s")
        assert {status for status, _ in replies} == {200, 429}
        assert not server.metric('dsas_requests_total{outcome="failed"')
        print("every page was returned")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5000)
