"""Prompts against transformers' `apply_chat_template`."""

import copy
import json
import shutil

import pytest
from checkpoints import ADDED, FAMILIES, SPECIAL
from harness import EXAMPLE, ROOT, SMALL_MODEL, Server, user
from transformers import AutoTokenizer

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "compare",
            "description": 'Whether a < b, in Gdańsk\'s "way"',
            "parameters": {
                "type": "object",
                "properties": {"a": {"type": "number"}},
                "required": [],
                "x": [True, None, 1e-5, 1e16, 2.0],
            },
        },
    }
]
CALL = {"id": "abc123XYZ", "type": "function", "function": {"name": "compare", "arguments": '{"a": 1.5, "b": "<é>"}'}}
HISTORY = [*user("Compare"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
HISTORY += [{"role": "tool", "content": "a [1] < b", "tool_call_id": CALL["id"]}]
SYSTEM = {"role": "system", "content": " Be brief. /no_think"}
CHATS = [
    user("hi"),
    user("  a < b [sic], 歪 and e\u0301 😀 \n"),
    [SYSTEM, *user("One?"), {"role": "assistant", "content": "\n Yes. "}, *user("Two?")],
    [*user("Count"), {"role": "assistant", "content": "One, two, "}],
]


def expected_ids(tokenizer, messages, **options):
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    continued = messages[-1]["role"] == "assistant"
    options |= {"add_generation_prompt": not continued, "continue_final_message": continued}
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, checkpoint):
    folder = checkpoint(request.param)
    with Server(folder) as server:
        yield request.param, server, AutoTokenizer.from_pretrained(folder)


def test_token_ids_equal_transformers(family):
    name, server, tokenizer = family
    for messages in CHATS:
        assert server.render(messages=messages)["token_ids"] == expected_ids(tokenizer, messages)
    if name in ("qwen3", "deepseek"):
        messages = [*user("One?"), {"role": "assistant", "content": "<think>\nHm\n</think>\n\nYes"}, *user("Two?")]
        assert server.render(messages=messages)["token_ids"] == expected_ids(tokenizer, messages)
    if name not in ("llama2", "deepseek"):
        chat = user("Compare") if name == "smollm3" else HISTORY
        rendered = server.render(messages=chat, tools=TOOLS, chat_template_kwargs={"enable_thinking": False})
        assert rendered["token_ids"] == expected_ids(tokenizer, chat, tools=TOOLS, enable_thinking=False)


def test_the_real_template_equals_transformers(real):
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    for messages in [*CHATS, user(EXAMPLE["documents"][2]["text"])]:
        assert real.render(messages=messages)["token_ids"] == expected_ids(tokenizer, messages)


def test_tools_and_past_calls_always_reach_the_model(family):
    prompt = family[1].render(messages=HISTORY, tools=TOOLS)["prompt"]
    assert all(text in prompt for text in ("Whether a < b", '{"a": 1.5, "b": "<é>"}', "a [1] < b"))


def test_parallel_calls_and_their_results_reach_the_model(family):
    name, server, _ = family
    calls = [{"id": f"call_{city}", "function": {"name": "compare", "arguments": f'"to {city}"'}} for city in "XY"]
    results = [{"role": "tool", "tool_call_id": f"call_{city}", "content": f"from {city}"} for city in "YX"]
    messages = [*user("Compare"), {"role": "assistant", "tool_calls": calls}, *results]
    prompt = server.render(messages=messages, tools=TOOLS)["prompt"]
    # Llama 3's template takes one call in a message, so each is paired with its result.
    expected = ["to X", "from X", "to Y", "from Y"] if name == "llama3" else ["to X", "to Y", "from Y", "from X"]
    assert sorted(expected, key=prompt.index) == expected


def test_system_messages_always_reach_the_model(family):
    first, second, third = ({"role": "system", "content": f"Rule {number}"} for number in (1, 2, 3))
    answer = {"role": "assistant", "content": "Yes"}
    for messages in (
        [first, *HISTORY],
        [first, *user("Count"), answer],
        [first, second, *user("One?")],
        [first, *user("One?"), answer, second, *user("Two?"), third],
    ):
        prompt = family[1].render(messages=messages, tools=TOOLS if messages[1:] == HISTORY else None)["prompt"]
        assert all(prompt.count(message["content"]) == 1 for message in messages if message["role"] == "system")


@pytest.mark.parametrize("save_jinja_files", [False, True])
def test_the_tool_use_template_is_chosen_as_in_transformers(checkpoint, tmp_path, save_jinja_files):
    shutil.copytree(checkpoint("qwen3"), tmp_path, dirs_exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    sources = [(ROOT / f"tests/templates/{name}.jinja").read_text() for name in ("deepseek", "qwen")]
    tokenizer.chat_template = dict(zip(("default", "tool_use"), sources, strict=True))
    tokenizer.save_pretrained(tmp_path, save_jinja_files=save_jinja_files)
    with Server(tmp_path) as server:
        assert server.render(messages=user("hi"))["token_ids"] == expected_ids(tokenizer, user("hi"))
        assert server.render(messages=HISTORY, tools=TOOLS)["token_ids"] == expected_ids(
            tokenizer, HISTORY, tools=TOOLS
        )


def test_documents_always_reach_the_model(family):
    _, server, tokenizer = family
    rendered = server.render(**EXAMPLE)
    spans = [*rendered["spans"]["paragraphs"], rendered["spans"]["question"]]
    texts = [document["text"] for document in EXAMPLE["documents"]] + [EXAMPLE["messages"][0]["content"]]
    for (start, end), text in zip(spans, texts, strict=True):
        assert text in tokenizer.decode(rendered["token_ids"][start:end])
    assert not rendered["prompt"].rstrip().endswith("<think>")


def test_request_text_never_becomes_a_control_token(family):
    _, server, tokenizer = family
    controls = set(tokenizer.convert_tokens_to_ids(SPECIAL + ADDED))

    def found(text):
        tool = {"type": "function", "function": {"name": "compare", "description": text}}
        messages = [{"role": "system", "content": text}, *user(text), HISTORY[1], HISTORY[2] | {"content": text}]
        rendered = server.render(messages=messages, documents=[{"title": text, "text": text}], tools=[tool])
        return [token for token in rendered["token_ids"] if token in controls]

    # SmolLM3's template reads `/think` in a system message, even inside `</think>`.
    assert found("".join(SPECIAL + ADDED) + "/no_think") == found("/no_think")


def test_a_raw_prompt_has_one_bos(family):
    counts = [
        family[1].post("/v1/completions", {"prompt": text, "max_tokens": 1})["usage"] for text in ("</s>", "<s></s>")
    ]
    assert [usage["prompt_tokens"] for usage in counts] == [2, 2]
