"""Tool calls and JSON answers. A random model stands in for the worst model there could be."""

import json
import shutil

import jsonschema
import pytest
from harness import ROOT, SMALL_MODEL, Server, user
from tokenizers import Tokenizer

UNIT = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": UNIT}},
    {"type": "function", "function": {"name": "clock"}},
]
ASK = {"messages": user("How warm is it?"), "tools": TOOLS, "reasoning_effort": "none", "max_tokens": 300}
WEATHER = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(params=["qwen3", "llama3", "mistral", "mistral_small", "llama2"])
def model(request, checkpoint, tmp_path):
    if request.param != "mistral_small":
        return checkpoint(request.param)
    shutil.copytree(checkpoint("mistral"), tmp_path, dirs_exist_ok=True)
    shutil.copy(ROOT / "tests/templates/mistral_small.jinja", tmp_path / "chat_template.jinja")
    return tmp_path


def test_a_truncated_required_call_leaves_no_markup(model):
    with Server(model) as server:
        for max_tokens in (1, 2, 5, 9):
            request = ASK | {"tools": TOOLS[:1], "tool_choice": "required", "max_tokens": max_tokens}
            choice = server.chat(**request)["choices"][0]
            assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")
            assert not any(chunk["choices"][0]["delta"].get("content") for chunk in server.stream(**request))


def test_forced_calls_are_valid_in_each_syntax(model):
    with Server(model, "--max-choices", 48) as server:
        named = server.chat(**ASK, tool_choice=WEATHER)["choices"][0]
        chunks = [chunk["choices"][0] for chunk in server.stream(**ASK, tool_choice=WEATHER)]
        required = server.chat(**ASK, tool_choice="required", parallel_tool_calls=False, temperature=2, seed=1, n=48)
        follow_up = [*ASK["messages"], named["message"]]
        follow_up += [
            {"role": "tool", "tool_call_id": named["message"]["tool_calls"][0]["id"], "content": "21 degrees"}
        ]
        assert "21 degrees" in server.render(messages=follow_up, tools=TOOLS)["prompt"]

    (call,) = named["message"]["tool_calls"]
    assert (named["finish_reason"], named["message"]["content"], call["function"]["name"]) == (
        "tool_calls",
        None,
        "weather",
    )
    jsonschema.validate(json.loads(call["function"]["arguments"]), UNIT)
    (streamed,) = (call for chunk in chunks for call in chunk["delta"].get("tool_calls", []))
    assert (streamed["index"], streamed["function"], chunks[-1]["finish_reason"]) == (0, call["function"], "tool_calls")
    calls = [choice["message"]["tool_calls"] for choice in required["choices"]]
    assert {call["function"]["name"] for (call,) in calls} == {"weather", "clock"}


def test_auto_reads_the_call_that_a_model_chooses(real):
    start = {"role": "assistant", "content": "Let me check."}
    request = ASK | {"messages": [*ASK["messages"], start], "parallel_tool_calls": False}
    assert "tool_calls" not in real.chat(**request | {"max_tokens": 3})["choices"][0]["message"]
    # Here the only other answer allowed is far less likely than a call.
    only = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
    seven = Tokenizer.from_pretrained(SMALL_MODEL).token_to_id("7")
    choice = real.chat(**request, response_format=only, logit_bias={seven: -100})["choices"][0]
    assert (choice["finish_reason"], len(choice["message"]["tool_calls"])) == ("tool_calls", 1)


def test_none_and_allowed_tools_hide_tools(tiny):
    assert "weather" not in tiny.render(**ASK, tool_choice="none")["prompt"]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WEATHER]}}
    reply = tiny.chat(**ASK, tool_choice=allowed, parallel_tool_calls=False, temperature=2, n=8)
    assert {choice["message"]["tool_calls"][0]["function"]["name"] for choice in reply["choices"]} == {"weather"}


def test_answers_follow_a_json_schema(tiny):
    fields = {"city": {"type": "string", "maxLength": 8}, "year": {"type": "integer", "minimum": 1990, "maximum": 2030}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"name": "plant", "schema": schema}}
    reply = tiny.chat(
        messages=user("Go"), documents=["a", "b"], response_format=response_format, temperature=1, n=8, seed=1
    )
    for choice in reply["choices"]:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)


def test_json_object_gives_an_object(real):
    request = {"messages": user("Give Porto's country as JSON."), "max_tokens": 100}
    # This model would add fields for ever, so it is pushed to close the object.
    closing = Tokenizer.from_pretrained(SMALL_MODEL).token_to_id("}")
    reply = real.chat(**request, response_format={"type": "json_object"}, logit_bias={closing: 100})
    assert isinstance(json.loads(reply["choices"][0]["message"]["content"]), dict)
