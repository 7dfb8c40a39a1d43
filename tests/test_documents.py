"""`documents`, the knobs, and the `dsas` report."""

import pytest
import torch
from harness import EXAMPLE, Server, user
from transformers import AutoModelForCausalLM

ONE_TOKEN = {"max_tokens": 1, "logprobs": True, "top_logprobs": 5, "ignore_eos": True, "reasoning_effort": "none"}


def report(server, **request):
    return server.chat(**EXAMPLE | ONE_TOKEN | request)["dsas"]


def test_every_shape_of_document_is_read(tiny):
    documents = [
        "plain 歪",
        {"text": " \n"},
        {"text": "titled", "title": "T", "id": "a", "url": "https://example.com", "other": 1},
        {"id": 7, "data": "cohere"},
        {"data": {"title": "U", "snippet": "fields", "year": 2009}},
    ]
    places = [(p["document"], p["id"], p["start"], p["end"]) for p in report(tiny, documents=documents)["paragraphs"]]
    assert places == [(0, None, 0, 7), (2, "a", 0, 6), (3, "7", 0, 6), (4, None, 0, 17)]
    prompt = tiny.render(messages=user("Q"), documents=documents)["prompt"]
    assert (
        "1:\nplain 歪\n\nPassage 3: T\ntitled\n\nPassage 4:\ncohere\n\nPassage 5: U\nfields\nyear: 2009\n\nQ" in prompt
    )


def test_an_empty_list_means_no_documents(tiny):
    assert "dsas" not in tiny.chat(messages=user("Q"), documents=[], max_tokens=1)


def test_explain_adds_the_layers_behind_each_gate(tiny):
    assert "layers" not in report(tiny)
    explained = report(tiny, dsas={"explain": True, "beta": 0.4, "alpha": 2, "top_k": 3})
    assert [explained[name] for name in ("mode", "applied", "reason", "alpha", "beta", "top_k")] == [
        "paper",
        True,
        None,
        2,
        0.4,
        3,
    ]
    assert [layer["layer"] for layer in explained["layers"]] == [2, 3]
    for layer in explained["layers"]:
        assert (min(layer["gates"]), max(layer["gates"])) == pytest.approx((0.4, 1))
        assert layer["key"] == [gate > sum(layer["gates"]) / 8 for gate in layer["gates"]]
    means = [(a + b) / 2 for a, b in zip(*(layer["gates"] for layer in explained["layers"]), strict=True)]
    assert [paragraph["gate"] for paragraph in explained["paragraphs"]] == pytest.approx(means)


def test_scores_are_shares_of_the_questions_attention(checkpoint, tiny):
    rendered = tiny.render(**EXAMPLE)
    model = AutoModelForCausalLM.from_pretrained(checkpoint("qwen3"), attn_implementation="eager")
    attentions = model(torch.tensor([rendered["token_ids"]]), output_attentions=True).attentions
    columns = torch.cat(attentions[2:])[:, :, slice(*rendered["spans"]["question"])].sum((0, 1, 2))
    shares = torch.stack([columns[start:end].sum() for start, end in rendered["spans"]["paragraphs"]])
    scores = [paragraph["score"] for paragraph in report(tiny, dsas={"mode": "off"})["paragraphs"]]
    assert scores == pytest.approx((shares / shares.sum()).tolist(), abs=1e-4)


def test_beta_one_equals_off(tiny):
    knobs = [{"mode": "off"}, {"beta": 1}, {}]
    off, identity, steered = (tiny.chat(**EXAMPLE | ONE_TOKEN, dsas=dsas)["choices"] for dsas in knobs)
    assert off == identity != steered


@pytest.mark.parametrize(
    ("reason", "request_"),
    [
        ("mode_off", {"dsas": {"mode": "off"}}),
        ("no_paragraphs", {"documents": [" "]}),
        ("no_question", {"messages": user(" ")}),
        ("single_paragraph", {"documents": ["one"]}),
        ("no_steered_layers", {"dsas": {"layer_fraction": 0}}),
        ("stages_off", {"dsas": {"cgw": False, "ras": False}}),
    ],
)
def test_the_report_says_why_steering_did_not_run(tiny, reason, request_):
    dsas = report(tiny, **request_)
    assert (dsas["applied"], dsas["reason"]) == (False, reason)


def test_a_long_document_becomes_paragraphs_that_cover_it(tiny):
    text = "\n\n".join(document["text"] for document in EXAMPLE["documents"])
    request = {"documents": [text], "dsas": {"max_paragraph_tokens": 100}}
    dsas = report(tiny, **request)
    assert dsas["applied"]
    assert "".join(text[paragraph["start"] : paragraph["end"]] for paragraph in dsas["paragraphs"]) == text
    assert all(end - start <= 100 for start, end in tiny.render(**EXAMPLE | request)["spans"]["paragraphs"])


def test_a_follow_up_keeps_the_prefix_and_moves_the_question(tiny):
    first = tiny.render(**EXAMPLE)
    messages = [*EXAMPLE["messages"], {"role": "assistant", "content": "Porto."}, *user("When? Be brief. When?")]
    second = tiny.render(messages=messages, documents=EXAMPLE["documents"], dsas={"question": "Be brief."})
    end = first["spans"]["question"][1]
    assert second["token_ids"][:end] == first["token_ids"][:end]
    asked = {"prompt": second["token_ids"][slice(*second["spans"]["question"])], "echo": True, "max_tokens": 1}
    assert tiny.post("/v1/completions", asked | {"logit_bias": {2: 100}})["choices"][0]["text"].strip() == "Be brief."


@pytest.mark.parametrize("name", ["a.pdf", '27" monitor.pdf', 'a > "b".pdf'])
def test_open_webui_sources_are_steered_with_no_change_to_the_prompt(tiny, name):
    sources = "".join(
        f'<source id="1" name="{name}">{document["text"]}</source>\n' for document in EXAMPLE["documents"]
    )
    text = f'Cite when a tag like <source id="1"> has an id.\n<context>\n{sources}</context>\nWhich plant?'
    dsas = report(tiny, messages=user(text), documents=None)
    assert dsas["applied"]
    assert [paragraph["end"] for paragraph in dsas["paragraphs"]] == [len(d["text"]) for d in EXAMPLE["documents"]]
    assert text in tiny.render(messages=user(text))["prompt"]


def test_defaults_come_from_flags_and_the_environment(checkpoint):
    environment = {"DSAS_DEFAULT_BETA": "0.25", "DSAS_DEFAULT_MODE": "off", "DSAS_THREADS": "", "DSAS_API_KEY": ""}
    with Server(checkpoint("qwen3"), "--default-alpha", 3, env=environment) as server:
        dsas = report(server)
    assert (dsas["mode"], dsas["alpha"], dsas["beta"]) == ("off", 3, 0.25)
