"""Mode `focus`, its profiles, and the attention that it and the studies read."""

import json

import pytest
import torch
from harness import CHAT, EXAMPLE, SMALL_MODEL, Server, dsas, failure, user
from transformers import AutoModelForCausalLM

PLANTS = [("Almar", "Leeds", 210), ("Corvin", "Turku", 95), ("Dunhol", "Graz", 480), ("Elgar", "Lyon", 66)]
PLANTS += [("Fenros", "Brno", 152), ("Kelnor", "Cork", 731), ("Lortam", "Porto", 304), ("Marber", "Malmö", 57)]
DOCUMENTS = [
    {"title": f"{name} Mill", "text": f"{name} Mill is a bakery in {city}. It has {staff} workers."}
    for name, city, staff in PLANTS
]
ASKED = {"messages": user("How many workers does Kelnor Mill have?"), "documents": DOCUMENTS}
ONE_TOKEN = {"max_tokens": 1, "logprobs": True, "top_logprobs": 5}


def ask(server, request=ASKED, **knobs):
    return server.chat(**ONE_TOKEN | request, dsas={"mode": "focus"} | knobs)


def column(reply, name):
    return [paragraph[name] for paragraph in reply["dsas"]["paragraphs"]]


def logprobs(reply):
    return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]


def test_the_answer_is_that_of_the_kept_paragraphs_alone(focused):
    reply = ask(focused)
    aside = column(reply, "set_aside")
    assert (reply["dsas"]["applied"], aside[5], sum(aside) >= 4) == (True, False, True)
    assert column(reply, "gate") == [0 if left else 1 for left in aside]
    assert reply["usage"]["prompt_tokens"] == len(focused.render(**ASKED)["token_ids"])
    # They keep their numbers, and the likely ones come last.
    scores = column(reply, "score")
    ranked = sorted((index for index, left in enumerate(aside) if not left), key=scores.__getitem__, reverse=True)
    likely = max(2, sum(score > 0.5 for score in scores))
    kept = ranked[likely:] + ranked[:likely]
    passages = "".join(f"Passage {i + 1}: {DOCUMENTS[i]['title']}\n{DOCUMENTS[i]['text']}\n\n" for i in kept)
    message = f"Use these passages to answer.\n\n{passages}{ASKED['messages'][0]['content']}"
    assert reply["choices"] == ask(focused, {"messages": user(message)}, mode="off")["choices"]
    assert reply["choices"] != ask(focused, mode="off")["choices"]


def test_untitled_parts_of_one_document_are_set_aside(focused):
    text = "\n\n".join(document["text"] for document in DOCUMENTS)
    reply = ask(focused, ASKED | {"documents": [text], "max_tokens": 20}, max_paragraph_tokens=32, citations=True)
    kept = [text[p["start"] : p["end"]] for p in reply["dsas"]["paragraphs"] if not p["set_aside"]]
    assert DOCUMENTS[5]["text"] in "".join(kept)
    assert len(kept) <= 4
    source = reply["choices"][0]["message"]["citations"][0]["sources"][0]
    assert text[source["start"] : source["end"]] in DOCUMENTS[5]["text"]


@pytest.mark.parametrize("question", ["Give me a summary of the bakeries.", "Which bakery has the most workers?"])
def test_a_broad_request_keeps_everything(focused, question):
    request = ASKED | {"messages": user(question)}
    reply = ask(focused, request)
    assert (reply["dsas"]["applied"], reply["dsas"]["reason"]) == (False, "broad_request")
    assert (column(reply, "set_aside"), column(reply, "gate")) == ([False] * 8, [1] * 8)
    assert reply["choices"] == ask(focused, request | {"cache_salt": "apart"}, mode="off")["choices"]


def test_beta_one_equals_off(focused):
    reply = ask(focused, beta=1)
    assert (reply["choices"], reply["dsas"]["reason"]) == (ask(focused, mode="off")["choices"], "beta_one")


def test_what_is_suppressed_loses_attention_in_proportion_to_beta(focused):
    plain, damped = ask(focused, mode="off", attention=True), ask(focused, beta=0.25, attention=True, explain=True)
    assert set(column(damped, "gate")) == {0.25, 1}
    # Up to the first steered layer's weights, both have computed the same.
    layer = damped["dsas"]["layers"][0]["layer"]
    for rows in ("question", "target"):
        before, after = (reply["dsas"]["attention"][rows][layer] for reply in (plain, damped))
        for old, new, aside in zip(before, after, column(damped, "set_aside"), strict=True):
            assert 0.25 * old <= new < 0.6 * old if aside else new > old
    answers = [
        logprobs(ask(focused, **knobs)) for knobs in ({"beta": 0.25}, {"beta": 0.5}, {"beta": 0.5, "ras": False})
    ]
    assert answers[0] == logprobs(damped) != answers[1] != answers[2] != logprobs(plain)


def test_k_changes_the_scores_and_alpha_what_is_kept(focused):
    assert column(ask(focused, top_k=1), "score") != pytest.approx(column(ask(focused), "score"), abs=1e-3)
    more = []
    for question in ("Which dishwasher uses the P-75 pump?", "Where is Plant 5?", EXAMPLE["messages"][0]["content"]):
        weak, strong = (ask(focused, EXAMPLE | ONE_TOKEN | {"messages": user(question)}, alpha=a) for a in (0, 16))
        assert column(weak, "score") == column(strong, "score")
        more.append(sum(column(weak, "set_aside")) - sum(column(strong, "set_aside")))
    assert min(more) >= 0 < max(more)


@pytest.mark.parametrize("first", [{"mode": "off"}, {}, {"beta": 0.5}])
def test_a_follow_up_scores_from_the_cache_and_equals_cold(focused, first):
    salt = {"cache_salt": json.dumps(first)}
    ask(focused, ASKED | salt | {"messages": user("Where is Almar Mill?")}, **first)
    warm, cold = ask(focused, ASKED | salt), ask(focused, ASKED | {"cache_salt": f"cold {first}"})
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == focused.render(**ASKED)["spans"]["question"][0]
    assert (warm["choices"], warm["dsas"]) == (cold["choices"], cold["dsas"])


@pytest.mark.parametrize("first", ["paper", "focus"])
def test_a_plain_request_goes_on_from_a_steered_one_and_equals_cold(focused, first):
    salt = {"cache_salt": f"steered by {first}"}
    ask(focused, ASKED | salt, mode=first)
    warm, cold = (ask(focused, ASKED | s, mode="off") for s in (salt, {"cache_salt": f"not steered by {first}"}))
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == focused.render(**ASKED)["spans"]["question"][0]
    assert (warm["choices"], warm["dsas"]) == (cold["choices"], cold["dsas"])


def test_the_studies_figures_are_transformers_attention(checkpoint, tiny):
    rendered = tiny.render(**EXAMPLE)
    model = AutoModelForCausalLM.from_pretrained(checkpoint("qwen3"), attn_implementation="eager")
    weights = torch.cat(model(torch.tensor([rendered["token_ids"]]), output_attentions=True).attentions).detach()
    spans = [slice(*span) for span in rendered["spans"]["paragraphs"]]
    options = {"mode": "off", "attention": True, "top_k": 7}
    found = tiny.chat(**EXAMPLE | {"max_tokens": 1, "dsas": options})["dsas"]["attention"]
    for name, rows in (("question", slice(*rendered["spans"]["question"])), ("target", slice(-1, None))):
        columns = weights[:, :, rows].sum(1).mean(1)
        expected = torch.stack([columns[:, span].topk(7).values.sum(1) for span in spans], 1)
        torch.testing.assert_close(torch.tensor(found[name]), expected, atol=1e-3, rtol=0)
    between = [[weights[2:, :, a, b][:, :, -64:].sum(3).mean() for b in spans] for a in spans]
    torch.testing.assert_close(torch.tensor(found["paragraphs"]), torch.tensor(between), atol=1e-3, rtol=0)


def test_focus_without_a_profile_names_the_command(checkpoint, tiny):
    reply = tiny.call(CHAT, EXAMPLE | {"dsas": {"mode": "focus"}})
    assert (reply.status, "dsas calibrate" in reply.json["error"]["message"]) == (400, True)
    assert "dsas calibrate" in failure("--model", checkpoint("qwen3"), "--scorer", "self", "--default-mode", "focus")


def test_focus_is_the_default_only_with_a_measured_gain(focused, profile, tmp_path):
    assert focused.chat(**ASKED | ONE_TOKEN)["dsas"]["mode"] == "paper"
    (tmp_path / "p.json").write_text(json.dumps(json.loads(profile.read_text()) | {"gain": 4.0}))
    with Server(SMALL_MODEL, "--profile", tmp_path / "p.json", "--quant", "int8") as server:
        report = server.chat(**ASKED | ONE_TOKEN)["dsas"]
    assert (report["mode"], report["beta"], report["applied"]) == ("focus", 0, True)


def test_a_profile_is_checked_on_load(checkpoint, profile, tmp_path):
    assert "was fitted for" in failure("--model", checkpoint("qwen3"), "--profile", profile)
    whole = json.loads(profile.read_text())
    retrained = whole | {"model": whole["model"] | {"fingerprint": "0" * 16}}
    damages = {"format version 2": whole | {"version": 2}, "do not fit": whole | {"layers": 3}, "fitted for": retrained}
    for cause, damaged in (damages | {"not a profile": {}}).items():
        (tmp_path / "p.json").write_text(json.dumps(damaged))
        assert cause in failure("--model", SMALL_MODEL, "--profile", tmp_path / "p.json")


def test_calibrate_reads_labelled_questions_and_resumes(checkpoint, tmp_path):
    rows = [
        {
            "question": f"Where is {name} Mill?",
            "documents": [d | {"supporting": name in d["title"]} for d in DOCUMENTS],
        }
        for name, _, _ in PLANTS
    ]
    (tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    output, readings = tmp_path / "p.json", tmp_path / "p.readings.jsonl"
    command = ["calibrate", tmp_path / "q.jsonl", "--model", checkpoint("qwen3"), "--generated", 0, "-o", output]
    assert "q.jsonl: all evidence in the top four" in dsas(*command)[0]
    whole, fitted = readings.read_bytes(), output.read_bytes()
    readings.write_bytes(whole[: len(whole) // 2])
    dsas(*command)
    assert (readings.read_bytes(), output.read_bytes()) == (whole, fitted)


def test_a_follow_up_to_a_broad_request_is_scored_from_the_cache(focused):
    for beta in (0, 0.5):
        request = ASKED | {"cache_salt": f"broad {beta}"}
        assert not ask(focused, request | {"messages": user("Summarise them.")}, beta=beta)["dsas"]["applied"]
        assert ask(focused, request, beta=beta)["usage"]["prompt_tokens_details"]["cached_tokens"] > 200


def test_open_webui_sources_are_emptied_in_place(focused):
    def message(texts):
        sources = "".join(f'<source id="{index}">{text}</source>\n' for index, text in enumerate(texts))
        return {
            "messages": user(f"<context>\n{sources}</context>\n{ASKED['messages'][0]['content']}"),
            "max_tokens": 16,
        }

    reply = ask(focused, message(document["text"] for document in DOCUMENTS))
    assert (reply["dsas"]["applied"], "731" in reply["choices"][0]["message"]["content"]) == (True, True)
