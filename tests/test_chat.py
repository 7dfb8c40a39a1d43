"""Answers: streamed and whole, sampled, stopped and counted."""

import json
import math
import shutil

import pytest
from harness import EXAMPLE, Server, user
from tokenizers import Tokenizer

STORY = user("Tell me a story.")


def forced(text):
    """Makes any model answer with `text` as a JSON string."""
    schema = {"type": "json_schema", "json_schema": {"name": "forced", "schema": {"const": text}}}
    return {"messages": user("Go"), "response_format": schema, "reasoning_effort": "none"}


def content(reply):
    return reply["choices"][0]["message"]["content"]


def joined(chunks):
    return "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])


def test_the_stream_equals_the_whole_answer(real):
    whole = real.chat(**EXAMPLE)
    chunks = list(real.stream(**EXAMPLE, stream_options={"include_usage": True}))
    assert joined(chunks) == content(whole) != ""
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert [chunk["dsas"] for chunk in chunks if "dsas" in chunk] == [chunks[0]["dsas"]] == [whole["dsas"]]
    finishes = [chunk["choices"][0]["finish_reason"] for chunk in chunks[:-1]]
    assert finishes == [None] * (len(chunks) - 2) + [whole["choices"][0]["finish_reason"]]
    assert chunks[-1]["choices"] == []
    assert chunks[-1]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    assert whole["usage"]["prompt_tokens"] == len(real.render(**EXAMPLE)["token_ids"])


def test_a_natural_ending_is_stop(real):
    reply = real.chat(messages=user("What is the capital of France?"), max_tokens=None, stop=None, n=None, tools=None)
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert "Paris" in content(reply)
    assert "dsas" not in reply


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_both_names_of_the_token_limit_hold(real, name):
    reply = real.chat(messages=STORY, **{name: 1})
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (1, "length")


def test_a_full_context_ends_with_length(checkpoint):
    with Server(checkpoint("qwen3"), "--max-context", 100) as server:
        reply = server.chat(messages=STORY, max_tokens=10**9, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (100, "length")


def test_characters_split_over_tokens_arrive_whole(tiny):
    assert joined(tiny.stream(**forced("歪😀"))) == content(tiny.chat(**forced("歪😀"))) == '"歪😀"'
    cut = forced("歪😀") | {"max_tokens": 6}
    assert joined(tiny.stream(**cut)) == content(tiny.chat(**cut)) == '"歪'


def test_a_stop_string_split_over_tokens_is_never_sent(tiny):
    chunks = list(tiny.stream(**forced("ABCDEFGHIJKLM"), stop="DEFGHIJ"))
    assert (joined(chunks), chunks[-1]["choices"][0]["finish_reason"]) == ('"ABC', "stop")
    assert joined(tiny.stream(**forced("ABCDEFG"), stop=["DEFGHIJ", '"!'])) == '"ABCDEFG"'


def test_logprobs_do_not_give_a_stop_string_away(tiny):
    tokens = tiny.chat(**forced("ABXCXYZ"), stop="XYZ", logprobs=True)["choices"][0]["logprobs"]["content"]
    assert "".join(token["token"] for token in tokens) == '"ABXC'


def test_a_seed_repeats_and_choices_differ(real):
    def answers(seed):
        reply = real.chat(messages=STORY, temperature=1.2, top_p=0.95, seed=seed, n=3, max_tokens=8, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 24
        return [choice["message"]["content"] for choice in reply["choices"]]

    assert answers(1) == answers(1) != answers(2)
    assert len(set(answers(1))) == 3


@pytest.mark.parametrize("narrow", [{"temperature": 0.00001}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_narrow_sampling_is_greedy(real, narrow):
    greedy = content(real.chat(messages=STORY, max_tokens=8))
    assert content(real.chat(messages=STORY, max_tokens=8, **{"temperature": 2} | narrow)) == greedy


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_change_a_repetitive_answer(tiny, penalty):
    request = {"messages": STORY, "max_tokens": 200, "ignore_eos": True}
    assert content(tiny.chat(**request, **{penalty: 2})) != content(tiny.chat(**request))


def test_logprobs_describe_the_content(real):
    request = {"messages": STORY, "max_tokens": 5, "logprobs": True, "top_logprobs": 3}
    reply = real.chat(**request)
    tokens = reply["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(token["bytes"]) for token in tokens).decode() == content(reply)
    for token in tokens:
        top = [entry["logprob"] for entry in token["top_logprobs"]]
        assert len(top) == 3 and top == sorted(top, reverse=True) and top[0] == token["logprob"]
        assert 0 < sum(map(math.exp, top)) <= 1.0001
    streamed = [chunk["choices"][0]["logprobs"] for chunk in real.stream(**request)]
    assert [token for logprobs in streamed if logprobs for token in logprobs["content"]] == tokens


def test_parts_null_content_and_the_developer_role_are_accepted(tiny):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    loose = [{"role": "developer", "content": "Be brief."}, *user(None), *user(parts)]
    strict = [{"role": "system", "content": "Be brief."}, *user(""), *user("One\ntwo")]
    assert tiny.render(messages=loose, unknown_field=1) == tiny.render(messages=strict)


def test_a_final_assistant_message_is_continued(real):
    messages = [*user("What is the capital of France?"), {"role": "assistant", "content": "The capital of France is"}]
    assert content(real.chat(messages=messages, max_tokens=1)) == " Paris"


def test_every_end_token_stops(checkpoint, tmp_path):
    shutil.copytree(checkpoint("llama3"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 4]}))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"eos_token_id": 5}))
    with Server(tmp_path) as server:
        replies = [server.chat(messages=STORY, logit_bias={token: 100}, max_tokens=3) for token in (2, 4, 5, 7, 6)]
    assert [reply["choices"][0]["finish_reason"] for reply in replies] == ["stop"] * 4 + ["length"]


def test_reasoning_goes_apart_from_constrained_content(checkpoint):
    folder = checkpoint("deepseek")
    closing = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("</think>")
    request = forced("yes") | {"reasoning_effort": "high", "logit_bias": {closing: 3}, "temperature": 1, "seed": 1}
    with Server(folder) as server:
        message = server.chat(**request)["choices"][0]["message"]
        deltas = [chunk["choices"][0]["delta"] for chunk in server.stream(**request)]
    assert message["content"] == '"yes"'
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == message["reasoning_content"] != ""


def test_completions_take_text_tokens_and_lists(real):
    def complete(**body):
        return real.post("/v1/completions", {"temperature": 0, "max_tokens": 4, **body})

    def texts(**body):
        return [choice["text"] for choice in complete(**body)["choices"]]

    rendered, answer = real.render(messages=STORY), content(real.chat(messages=STORY, max_tokens=4))
    assert texts(prompt=rendered["prompt"]) == texts(prompt=rendered["token_ids"]) == [answer]
    assert texts(prompt=["1 2 3", rendered["prompt"]], n=2) == [" 4 5", " 4 5", answer, answer]
    assert texts(prompt="1 2 3", echo=True, stop="5") == ["1 2 3 4 "]
    chunks = real.stream("/v1/completions", prompt="1 2 3", max_tokens=4)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " 4 5"
    logprobs = complete(prompt="1 2 3", logprobs=2)["choices"][0]["logprobs"]
    assert (logprobs["tokens"], logprobs["text_offset"]) == ([" ", "4", " ", "5"], [0, 1, 2, 3])
    assert [len(top) for top in logprobs["top_logprobs"]] == [2] * 4
