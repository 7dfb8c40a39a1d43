"""Bad input gets OpenAI's error object, naming the field, before any stream starts."""

import json
import shutil
import socket

import pytest
from harness import CHAT, Server, user

HELLO = {"messages": user("hi"), "max_tokens": 1}


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": definition}}


BAD_FIELDS = [
    ("messages", {"messages": []}),
    ("messages", {"messages": None}),
    ("messages", {"messages": user("x") * 4097}),
    ("messages", {"messages": [{"role": "system", "content": "x"}], "documents": ["a"]}),
    ("messages[0].role", {"messages": [{"content": "x"}]}),
    ("messages[0].role", {"messages": [{"role": "wizard", "content": "x"}]}),
    ("messages[0].content", {"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}),
    ("documents", {"documents": "text"}),
    ("documents", {"documents": ["x"] * 4097}),
    ("documents[1]", {"documents": ["x", {"title": "no text"}]}),
    ("documents[0]", {"documents": [{"data": {}}]}),
    ("documents[0]", {"documents": [5]}),
    ("dsas.alpha", {"dsas": {"alpha": 16.5}}),
    ("dsas.beta", {"dsas": {"beta": -0.1}}),
    ("dsas.beta", {"dsas": {"beta": "high"}}),
    ("dsas.top_k", {"dsas": {"top_k": 0}}),
    ("dsas.layer_fraction", {"dsas": {"layer_fraction": 2}}),
    ("dsas.mode", {"dsas": {"mode": "fast"}}),
    ("dsas.gamma", {"dsas": {"gamma": 1}}),
    ("dsas.question", {"documents": ["a"], "dsas": {"question": "absent"}}),
    ("dsas.max_paragraph_tokens", {"dsas": {"max_paragraph_tokens": 15}}),
    ("alpha", {"alpha": 1}),
    ("beta", {"beta": 0.5}),
    ("temperature", {"temperature": -1}),
    ("top_p", {"top_p": 1.5}),
    ("max_tokens", {"max_tokens": 0}),
    ("max_tokens", {"max_tokens": -1}),
    ("n", {"n": 17}),
    ("stop", {"stop": ["x"] * 17}),
    ("logit_bias", {"logit_bias": {"999999": 1}}),
    ("top_logprobs", {"top_logprobs": 2}),
    ("top_logprobs", {"logprobs": True, "top_logprobs": 21}),
    ("modalities", {"modalities": ["text", "audio"]}),
    ("functions", {"functions": [{"name": "f"}]}),
    ("tools[0].function.name", {"tools": [{"type": "function", "function": {"name": "a b"}}]}),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice", {"tool_choice": {"type": "function", "function": {"name": "f"}}}),
    ("response_format", {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}}),
    ("response_format", {"response_format": schema({"$ref": "#"})}),
    ("response_format", {"response_format": schema({"enum": list(range(9000))})}),
    ("tools", {"tools": [{"type": "function", "function": {"name": "f"}}] * 513}),
    ("messages[0].function_call", {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}),
    ("chat_template_kwargs.messages", {"chat_template_kwargs": {"messages": []}}),
]


def error(reply, status):
    assert reply.status == status, reply.text
    assert set(reply.json["error"]) == {"message", "type", "param", "code"}
    return reply.json["error"]


@pytest.mark.parametrize(("param", "fields"), BAD_FIELDS, ids=[param for param, _ in BAD_FIELDS])
def test_a_bad_field_is_named(tiny, param, fields):
    for path in (CHAT, f"{CHAT}/render"):
        assert error(tiny.call(path, HELLO | fields | {"stream": True}), 400)["param"] == param


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("documents", {"documents": ["a"]}),
        ("prompt", {"prompt": []}),
        ("prompt", {"prompt": [10**6]}),
        ("suffix", {"suffix": "x"}),
    ],
)
def test_a_bad_completion_field_is_named(tiny, param, fields):
    assert error(tiny.call("/v1/completions", {"prompt": "x"} | fields), 400)["param"] == param


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"messages": "\xff"}', b'{"a":' * 9999, b"{} x", b'{"a":[' + b"0," * 10**6 + b"0]}"],
    ids=len,
)
def test_a_malformed_body_is_a_400(tiny, body):
    error(tiny.call(CHAT, body), 400)


def test_a_body_with_a_byte_order_mark_is_read(tiny):
    assert tiny.call(CHAT, json.dumps(HELLO, indent=1).replace("\n", "\r\n").encode("utf-8-sig")).status == 200


def test_unknown_routes_methods_and_models_are_errors_too(tiny):
    error(tiny.call("/v1/nothing"), 404)
    error(tiny.call(CHAT), 405)
    assert "acme/tiny" in error(tiny.call(CHAT, HELLO | {"model": "gpt-4"}), 404)["message"]
    error(tiny.call("/v1/models/gpt-4"), 404)
    assert tiny.call("/v1/models/acme/tiny").json == tiny.call("/v1/models").json["data"][0]


@pytest.mark.parametrize(("size", "counted"), [(15_000, "prompt has 1"), (30 << 20, "prompt has at least")])
def test_an_oversized_prompt_is_refused_with_the_counts(tiny, size, counted):
    before = tiny.memory("VmHWM")
    refusal = error(tiny.call(CHAT, HELLO | {"documents": ["<7" * (size // 2)], "stream": True}), 400)
    assert refusal["code"] == "context_length_exceeded"
    assert refusal["message"].startswith("This model's maximum context length is 4096 tokens")
    assert counted in refusal["message"]
    assert tiny.memory("VmHWM") - before < 256 << 20


def test_the_body_limit_is_32_mib(tiny):
    assert tiny.call(CHAT, HELLO | {"padding": "x" * (31 << 20)}).status == 200
    error(tiny.call(CHAT, HELLO | {"padding": "x" * (32 << 20)}), 413)


@pytest.mark.parametrize(
    "sent", [b"POST /v1/chat", b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"]
)
def test_a_slow_sender_is_cut_off(checkpoint, sent):
    with Server(checkpoint("qwen3"), "--client-timeout", 0.3) as server:
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
            connection.sendall(sent)
            received = connection.makefile("rb").read()
    assert received == b"" or received.startswith(b"HTTP/1.1 408")


def test_awkward_schemas_work_or_are_a_400(tiny):
    def ask(definition):
        return tiny.call(
            CHAT, HELLO | {"response_format": schema(definition), "max_tokens": 20, "reasoning_effort": "none"}
        )

    chain = {f"a{index}": {"$ref": f"#/$defs/a{index + 1}"} for index in range(4000)} | {"a4000": {"type": "null"}}
    assert ask({"$ref": "#/$defs/a0", "$defs": chain}).status == 200
    assert (
        ask({"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(600)}}).status == 200
    )
    endless = {"type": "object", "properties": {"a": {"$ref": "#/properties/a"}}, "required": ["a"]}
    assert error(ask(endless), 400)["param"] == "response_format"


def test_a_raw_prompt_of_control_tokens_is_counted_as_such(tiny):
    reply = tiny.post("/v1/completions", {"prompt": "<|im_start|>" * 3000, "max_tokens": 1})
    assert reply["usage"]["prompt_tokens"] == 3001


def test_a_list_of_prompts_takes_one_place_in_the_queue(checkpoint):
    with Server(checkpoint("qwen3"), "--max-waiting", 2) as server:
        assert len(server.post("/v1/completions", {"prompt": ["x"] * 32, "max_tokens": 1})["choices"]) == 32


def test_tools_that_a_template_drops_are_a_400(checkpoint, tmp_path):
    shutil.copytree(checkpoint("qwen3"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    with Server(tmp_path) as server:
        reply = server.call(CHAT, HELLO | {"tools": [{"type": "function", "function": {"name": "hi"}}]})
    assert error(reply, 400)["param"] == "tools"


def test_json_inside_a_string_cannot_escape_the_limits(tiny):
    nested = '{"\\u0024serde_json::private::RawValue" : "[0]"}'
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": nested}}]}
    bodies = [
        f'{{"messages": [{{"role": "user", "content": "Hi"}}], "unknown": {nested}}}'.encode(),
        {"messages": user("Hi"), "guided_json": nested},
        {"messages": [*user("Hi"), call, *user("Hi")]},
    ]
    for body in bodies:
        reply = tiny.call(CHAT, body)
        assert reply.status == 400 and "reserved key" in reply.text
    assert tiny.call(CHAT, {"messages": user("$serde_json::private::RawValue"), "max_tokens": 1}).status == 200
