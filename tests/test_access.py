"""Keys, hosts, origins, and what stays out of logs and metrics."""

import json

import pytest
import yaml
from harness import CHAT, EXAMPLE, ROOT, Server, user

OPEN = {"/health", "/ready", "/metrics"}


@pytest.fixture(scope="module")
def locked(checkpoint):
    with Server(checkpoint("qwen3"), "--api-key", "key-one", "--api-key", "key-two") as server:
        yield server


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_every_route_but_the_probes_needs_the_key(locked):
    paths = yaml.safe_load((ROOT / "openapi.yaml").read_text())["paths"] | {"/unrouted": {"get": {}}}
    assert len(paths) > 8
    for path, methods in paths.items():
        url, body = path.replace("{id}", "default"), {} if "post" in methods else None
        for headers in ({}, bearer("key-on"), bearer("")):
            assert locked.call(url, body, headers).status == (200 if path in OPEN else 401), path
        assert locked.call(url, body, bearer("key-two")).status != 401


def test_the_cache_is_private_to_key_and_salt(locked):
    def cached(key, **fields):
        usage = locked.call(CHAT, EXAMPLE | {"max_tokens": 1} | fields, bearer(key)).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("key-one"), cached("key-two"), cached("key-one", cache_salt="s")] == [0, 0, 0]
    assert cached("key-one") == cached("key-one", cache_salt="s") > 0


def test_request_text_and_keys_stay_out_of_logs_and_metrics(locked):
    secret = "hush-hush"
    headers = bearer("key-one") | {"x-request-id": "trace-1"}
    reply = locked.call(CHAT, {"messages": user(secret), "documents": [secret], "max_tokens": 2}, headers)
    assert reply.headers["x-request-id"] == "trace-1"
    locked.call(CHAT, {"messages": user("x"), "model": secret}, bearer("key-one"))
    locked.call(f"/v1/models/{secret}", None, bearer(secret))
    assert locked.call(f"/{secret}", None, {"x-request-id": f'"{secret}"'}).headers["x-request-id"].startswith("req_")
    locked.await_idle()
    assert not any(text in locked.log + locked.call("/metrics").text for text in (secret, "key-one"))
    (line,) = (json.loads(line) for line in locked.log.splitlines() if "trace-1" in line)
    assert (line["status"], line["outcome"], line["mode"]) == (200, "ok", "paper")


def test_without_a_key_only_known_hosts_are_served(checkpoint):
    with Server(checkpoint("qwen3"), "--allowed-host", "dsas.internal") as server:
        hosts = [
            "localhost:1",
            "[::1]:1",
            "host.docker.internal",
            "DSAS.internal",
            "rebound.example",
            "localhost.example",
        ]
        assert [server.call("/v1/models", None, {"Host": host}).status for host in hosts] == [200] * 4 + [403] * 2
        assert {server.call(path, None, {"Host": "rebound.example"}).status for path in OPEN} == {200}


def test_cors_is_off_unless_an_origin_is_listed(checkpoint, tiny):
    def allowed(server, origin):
        return server.call("/v1/models", None, {"Origin": origin}).headers["access-control-allow-origin"]

    assert allowed(tiny, "https://app.example") is None
    assert tiny.call(CHAT, EXAMPLE, {"Origin": "https://app.example", "Content-Type": "text/plain"}).status == 415
    with Server(checkpoint("qwen3"), "--allowed-origin", "https://app.example") as server:
        assert allowed(server, "https://app.example") == "https://app.example"
        assert allowed(server, "https://other.example") is None
