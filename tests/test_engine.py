"""Batching, the prefix cache, cancellation, overload and draining."""

import http.client
import json
import shutil
import signal
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import CHAT, EXAMPLE, SMALL_MODEL, Server, user, wait_until
from parity import long_documents
from safetensors.torch import load_file, save_file

MODES = [
    {"mode": "off"},
    {},
    {"ras": False},
    {"cgw": False, "beta": 0.1},
    {"layer_fraction": 0.25},
    {"layer_fraction": 1},
]
ENDLESS = {"messages": user("Tell me a story."), "ignore_eos": True}


def ask(server, question, dsas, salt=None, history=()):
    """What a request answers, and how many tokens it reused. Without a salt it is cold."""
    fields = {"max_tokens": 70, "logprobs": True, "ignore_eos": True, "cache_salt": salt or uuid.uuid4().hex}
    reply = server.chat(
        messages=[*history, *user(question)], documents=EXAMPLE["documents"], dsas=dsas | {"explain": True}, **fields
    )
    return (reply["choices"], reply["dsas"]), reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def send(server, body):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", CHAT, json.dumps(body | {"cache_salt": uuid.uuid4().hex}))
    return connection


@pytest.mark.parametrize("dsas", MODES, ids=str)
def test_warm_equals_cold(tiny, dsas):
    salt = uuid.uuid4().hex
    ask(tiny, "Who builds the pump?", dsas, salt)
    warm, cached = ask(tiny, "Is bleach safe?", dsas, salt)
    assert (warm, 0) == ask(tiny, "Is bleach safe?", dsas)
    documents_end = tiny.render(**EXAMPLE)["spans"]["paragraphs"][-1][1]
    assert cached == (0 if dsas.get("layer_fraction") == 1 else documents_end)


def test_modes_share_a_cache_without_changing_each_others_answers(tiny):
    for dsas in MODES + MODES[::-1]:
        assert ask(tiny, "Who builds the pump?", dsas, "shared")[0] == ask(tiny, "Who builds the pump?", dsas)[0]


@pytest.mark.parametrize("dsas", MODES[:3], ids=str)
def test_a_prompt_shorter_than_its_cache_entry_equals_cold(tiny, dsas):
    salt, history = uuid.uuid4().hex, [*user("First?"), {"role": "assistant", "content": "Yes. " * 50}]
    ask(tiny, "Second?", dsas, salt, history)
    warm, cached = ask(tiny, "First?", dsas, salt)
    assert cached > 0
    assert warm == ask(tiny, "First?", dsas)[0]


def test_batched_equals_alone_even_when_pages_run_out(checkpoint, tiny):
    requests = [(f"Question {index}?", dsas) for index, dsas in enumerate(MODES * 2)]
    alone = [ask(tiny, *request)[0] for request in requests]
    for size in ("512MiB", "6MiB"):
        flags = ["--served-model-name", "acme/tiny", "--cache-size", size]
        with Server(checkpoint("qwen3"), *flags) as server, ThreadPoolExecutor(12) as pool:
            assert list(pool.map(lambda request: ask(server, *request, "one")[0], requests)) == alone
            server.await_idle()


@pytest.mark.parametrize("stream", [True, False])
def test_work_stops_when_the_client_leaves(real, stream):
    real.await_idle()
    cancelled = 'dsas_requests_total{outcome="cancelled"'
    before = real.metric(cancelled), real.metric("dsas_prefill_seconds_count")
    decoding = send(real, ENDLESS | {"stream": stream})
    wait_until(lambda: real.metric("dsas_prefill_seconds_count") > before[1])
    long = [send(real, ENDLESS | {"stream": stream, "documents": long_documents(18)}) for _ in range(2)]
    wait_until(lambda: (real.metric("vllm:num_requests_running"), real.metric("vllm:num_requests_waiting")) == (2, 1))
    for connection in (*long, decoding):
        connection.close()
    real.await_idle()
    # Neither long prompt got as far as a first token, and the endless answer ended.
    assert (real.metric(cancelled), real.metric("dsas_prefill_seconds_count")) == (before[0] + 3, before[1] + 1)


def test_streams_and_short_requests_go_on_during_a_long_prefill(real):
    real.await_idle()
    long = send(real, ENDLESS | {"documents": long_documents(18)})
    wait_until(lambda: real.metric("vllm:num_requests_running") == 1)
    prefills = real.metric("dsas_prefill_seconds_count")
    assert real.chat(**ENDLESS, max_tokens=10)["usage"]["completion_tokens"] == 10
    assert real.metric("dsas_prefill_seconds_count") == prefills + 1
    long.close()


def test_a_stalled_reader_holds_nobody_up_and_is_cut_off(checkpoint):
    body = json.dumps(
        ENDLESS | {"stream": True, "n": 16, "logprobs": True, "top_logprobs": 20, "reasoning_effort": "none"}
    )
    with Server(checkpoint("qwen3"), "--client-timeout", 1) as server, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", server.port))
        stalled.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert server.chat(**ENDLESS, max_tokens=500)["usage"]["completion_tokens"] == 500
        server.await_idle()
        assert server.metric('dsas_requests_total{outcome="cancelled"') == 1


@pytest.mark.parametrize(
    "limit", [("--max-waiting", 2), ("--max-wait", 0.5), ("--max-waiting-size", "80KB", "--max-body-size", "80KB")]
)
def test_a_full_queue_answers_429_and_recovers(limit):
    body = ENDLESS | {"documents": long_documents(18), "max_tokens": 1}
    with Server(SMALL_MODEL, *limit) as server:
        held = []
        for _ in range(2):
            held.append(send(server, body))
            wait_until(lambda: server.metric("vllm:num_requests") + server.metric("dsas_requests_total") == len(held))
        refusal = server.call(CHAT, body)
        assert (refusal.status, refusal.json["error"]["type"]) == (429, "rate_limit_error")
        assert int(refusal.headers["Retry-After"]) >= 1
        for connection in held:
            connection.close()
        server.await_idle()
        assert server.call(CHAT, ENDLESS | {"max_tokens": 1}).status == 200


def test_one_requests_failure_fails_only_that_request(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama3"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][639] = float("nan")
    save_file(weights, folder / "model.safetensors")
    good, bad = ENDLESS | {"max_tokens": 99, "logit_bias": {639: -100}}, ENDLESS | {"logit_bias": {639: 100}}
    with Server(folder, "--dtype", "bf16", "--cache-size", "2MiB") as server, ThreadPoolExecutor(8) as pool:
        expected = server.chat(**good)["choices"]
        replies = list(pool.map(lambda body: server.call(CHAT, body | {"temperature": 0}), [good, bad] * 8))
        last_event = server.call(CHAT, bad | {"stream": True}).text.split("data: ")[-1]
    assert [reply.status for reply in replies] == [200, 500] * 8
    assert all(reply.json["choices"] == expected for reply in replies[::2])
    assert "not finite" in json.loads(last_event)["error"]["message"]


def test_sigterm_drains():
    with Server(SMALL_MODEL) as server:
        chunks = server.stream(**ENDLESS, max_tokens=150)
        next(chunks)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.call("/ready").status == 503)
        assert (server.call("/health").status, server.call(CHAT, ENDLESS).status) == (200, 503)
        assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0


def test_the_drain_timeout_ends_requests_with_an_error():
    with Server(SMALL_MODEL, "--drain-timeout", 0.2) as server, ThreadPoolExecutor() as pool:
        whole, streamed = (pool.submit(server.call, CHAT, ENDLESS | {"stream": stream}) for stream in (False, True))
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        server.process.send_signal(signal.SIGTERM)
        assert (whole.result().status, whole.result().json["error"]["code"]) == (503, "draining")
        assert json.loads(streamed.result().text.rpartition("data: ")[2]) == whole.result().json


def test_one_request_does_not_take_every_sequence(checkpoint):
    body = {"prompt": [[5 + index, 6] for index in range(24)], "n": 16, "max_tokens": 200, "ignore_eos": True}
    with Server(checkpoint("qwen3")) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.post, "/v1/completions", body)
        running_counts = []
        while not reply.done():
            running_counts.append(server.metric("vllm:num_requests_running"))
        assert [choice["index"] for choice in reply.result()["choices"]] == list(range(384))
        assert reply.result()["usage"]["completion_tokens"] == 384 * 200
        assert max(running_counts) == 128


def test_short_prompts_share_a_pass_and_equal_separate_passes(checkpoint):
    prompts = [list(range(10 + index, 20 + 2 * index)) for index in range(12)]
    body = {"max_tokens": 3, "temperature": 0, "logprobs": 2, "ignore_eos": True}
    with Server(checkpoint("qwen3")) as server:
        shared = server.post("/v1/completions", body | {"prompt": prompts, "cache_salt": "shared"})["choices"]
        prefill_count, step_count = (
            server.metric(f'dsas_batch_size_{part}{{kind="prefill"}}') for part in ("sum", "count")
        )
        alone = [server.post("/v1/completions", body | {"prompt": prompt})["choices"][0] for prompt in prompts]
    assert prefill_count > step_count
    assert [choice["logprobs"] for choice in shared] == [choice["logprobs"] for choice in alone]


def test_rerank_and_engine_metrics_start_at_zero(checkpoint):
    with Server(checkpoint("qwen3")) as server:
        lines = server.call("/metrics").text.splitlines()
    assert {'dsas_tokens_total{kind="prompt",mode="rerank"} 0', "dsas_preemptions_total 0"} <= set(lines)


def test_the_drain_has_a_deadline():
    with Server(SMALL_MODEL, "--drain-timeout", 0.2) as server:
        chunks = server.stream(**ENDLESS)
        next(chunks)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert "the drain timed out" in server.log
