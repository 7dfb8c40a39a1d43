"""A scorer model: its features, its cache of documents, and its loading."""

import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import CHAT, EXAMPLE, SMALL_MODEL, Server, dsas, failure, user, wait_until
from test_focus import ASKED, DOCUMENTS, ONE_TOKEN, PLANTS, ask, column, logprobs
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTION = ASKED["messages"][0]["content"]
BUS_LINES = [f"Bus line {number} runs from the harbour every {number + 4} minutes." for number in range(400)]


def rerank(server, documents, query=QUESTION, **fields):
    reply = server.post("/v1/rerank", {"query": query, "documents": documents, **fields})
    scores = {result["index"]: result["relevance_score"] for result in reply["results"]}
    return [scores[index] for index in range(len(documents))], reply["usage"]


def count_uncached(usage):
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """The command that fits a scorer's profile, the profile of its first four layers, and the documents."""
    directory = tmp_path_factory.mktemp("scorer")
    # One document takes two pages.
    documents = [DOCUMENTS[0] | {"text": " ".join(BUS_LINES[:6])}, *DOCUMENTS[1:]]
    rows = [
        {"question": f"Where is {name} Mill?", "documents": [d | {"supporting": name in d["title"]} for d in documents]}
        for name, _, _ in PLANTS
    ]
    (directory / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = ["calibrate", directory / "q.jsonl", "--as-scorer", "--model", SMALL_MODEL, "--dtype", "f32"]
    command += ["--generated", 0, "-o", directory / "p.json"]
    dsas(*command, "--layers", 4)
    return command, directory / "p.json", documents


def test_the_features_are_transformers_attention_over_independent_documents(calibrated):
    _, profile, documents = calibrated
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, attn_implementation="eager", dtype=torch.float32)
    question = "Where is Almar Mill?"
    message = user(f"Use these passages to answer.\n\n@Question: {question}\nAnswer in a few words.")
    preamble, query = tokenizer.apply_chat_template(message, tokenize=False, add_generation_prompt=True).split("@")
    header = tokenizer.encode("<|im_start|>\nPassage:")
    chunks = [header + tokenizer.encode(f" {d['title']}\n{d['text']}\n\n") for d in documents]
    parts = [tokenizer.encode(f"{preamble}Passage")[:-2], *chunks, tokenizer.encode(query)]
    positions = [range(len(parts[0])), *(range(1024 - len(chunk), 1024) for chunk in chunks)]
    positions.append(range(1024, 1024 + len(parts[-1])))
    owners = torch.tensor([index for index, part in enumerate(parts) for _ in part])
    is_header = torch.tensor([part in chunks and at < len(header) for part in parts for at in range(len(part))])
    visible = (owners[:, None] == owners) | (owners[:, None] == len(parts) - 1) & ~is_header
    mask = torch.zeros(visible.shape).masked_fill(~visible.tril(), -torch.inf)[None, None]
    tokens, positions = (torch.tensor([[item for part in lists for item in part]]) for lists in (parts, positions))
    with torch.no_grad():
        weights = torch.cat(model(tokens, mask, positions, output_attentions=True).attentions[:4])

    start = tokens.shape[1] - len(parts[-1]) + len(tokenizer.encode("Question:"))
    rows = [weights[:, :, start : start + len(tokenizer.encode(f" {question}"))].mean(2), weights[:, :, -1]]
    lines = torch.stack(rows, 1)
    expected = torch.stack([lines[..., owners == 1 + index].topk(10).values.sum(-1) for index in range(8)], -1)
    first_reading = json.loads(profile.with_suffix(".readings.jsonl").read_text().splitlines()[0])
    actual = torch.tensor(first_reading["result"]["shares"]).reshape(expected.shape)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_fewer_layers_are_fitted_from_the_stored_readings(calibrated, profile, checkpoint):
    command, path, _ = calibrated
    readings = path.with_suffix(".readings.jsonl").read_bytes()
    dsas(*command, "--layers", 3)
    assert path.with_suffix(".readings.jsonl").read_bytes() == readings
    model = checkpoint("qwen3")
    with Server(model, "--scorer", SMALL_MODEL, "--scorer-profile", path, "--default-mode", "focus") as server:
        assert '"layers":3' in server.log
    assert "--scorer-profile" in failure("--model", SMALL_MODEL, "--profile", path)
    flags = ["--model", model, "--default-mode", "focus", "--scorer"]
    assert "--as-scorer" in failure(*flags, SMALL_MODEL, "--scorer-profile", profile)
    assert "was fitted for" in failure(*flags, model, "--scorer-profile", path)
    assert "dsas calibrate --as-scorer" in failure(*flags, model)
    assert "--cache-size" in failure(*flags, SMALL_MODEL, "--cache-size", "8MiB")


def test_any_model_gets_focus_from_a_scorer_that_loads_on_first_use(checkpoint):
    with Server(checkpoint("qwen3"), "--scorer", SMALL_MODEL, "--served-model-name", "acme/tiny") as server:
        report = server.chat(**ASKED | ONE_TOKEN)["dsas"]
        assert (report["mode"], report["scorer"], "loaded the scorer" in server.log) == ("paper", "acme/tiny", False)
        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(lambda _: ask(server), range(3)))
        assert server.log.count("loaded the scorer") == 1
    for reply in replies:
        aside = column(reply, "set_aside")
        assert (reply["dsas"]["scorer"], aside[5], sum(aside) >= 4) == (SMALL_MODEL, False, True)


def test_a_scorer_that_cannot_load_fails_only_its_requests(checkpoint, tmp_path):
    with Server(checkpoint("qwen3"), "--scorer", tmp_path) as server:
        reply = server.call(CHAT, ASKED | {"dsas": {"mode": "focus"}})
        assert (reply.status, reply.json["error"]["code"]) == (503, "scorer_unavailable")
        assert (str(tmp_path) in reply.text, "config.json" in server.log) == (False, True)
        assert server.chat(**ASKED | ONE_TOKEN)["dsas"]["applied"]


def test_without_the_default_scorer_rerank_uses_the_served_model(checkpoint, tiny, tmp_path):
    with Server(checkpoint("qwen3"), env={"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}) as server:
        assert rerank(server, DOCUMENTS)[0] == rerank(server, DOCUMENTS)[0] == rerank(tiny, DOCUMENTS)[0]
        assert server.log.count("cannot load the scorer") == 1


def test_rerank_takes_blank_lists_and_refuses_too_many_tokens(scored):
    assert rerank(scored, [], '<context><source id="1">a</source></context> Why?')[0] == []
    assert rerank(scored, [" ", DOCUMENTS[5]])[0][0] == 0
    reply = scored.call("/v1/rerank", {"query": QUESTION, "documents": ["word " * 600_000]})
    assert (reply.status, "262144 tokens" in reply.text) == (400, True)


def test_scores_and_the_kept_set_do_not_depend_on_the_order(scored):
    def select(documents, salt):
        reply = ask(scored, EXAMPLE | ONE_TOKEN | {"documents": documents, "cache_salt": salt}, alpha=0)
        return {p["id"]: (p["score"], p["set_aside"]) for p in reply["dsas"]["paragraphs"]}

    expected = select(EXAMPLE["documents"], "given order")
    assert any(aside for _, aside in expected.values())
    for seed in range(3):
        assert select(random.Random(seed).sample(EXAMPLE["documents"], len(expected)), str(seed)) == expected


def test_identical_documents_get_one_score_and_displace_nothing(scored):
    once, repeated = (ask(scored, ASKED | {"documents": d}, alpha=0) for d in (DOCUMENTS, DOCUMENTS + DOCUMENTS[4:6]))
    for name in ("score", "set_aside"):
        assert column(repeated, name) == column(once, name) + column(once, name)[4:6]


def test_a_long_document_is_cut_alike_at_every_index(scored):
    text = "word " * 100
    reply = ask(scored, ASKED | {"documents": [text, *BUS_LINES[:10], text]}, max_paragraph_tokens=32)
    parts = [[(p["end"], p["score"]) for p in reply["dsas"]["paragraphs"] if p["document"] == i] for i in (0, 11)]
    assert (len(parts[0]) > 2, parts[0]) == (True, parts[1])


def test_k_changes_the_scores_and_alpha_what_is_kept(scored):
    assert column(ask(scored, top_k=1), "score") != pytest.approx(column(ask(scored), "score"), abs=1e-3)
    weak, strong = (ask(scored, EXAMPLE | ONE_TOKEN, alpha=alpha) for alpha in (0, 16))
    assert column(weak, "score") == column(strong, "score")
    assert sum(column(weak, "set_aside")) > sum(column(strong, "set_aside"))


def test_a_document_is_encoded_once_in_any_order_and_any_list(scored):
    def score(documents, salt="lists"):
        scores, usage = rerank(scored, documents, cache_salt=salt)
        return scores, count_uncached(usage)

    score(DOCUMENTS[:4] + BUS_LINES[:2])
    score(BUS_LINES[2:4] + DOCUMENTS[4:])
    _, query_count = score(DOCUMENTS[:4])
    warm, warm_count = score(DOCUMENTS[::-1])
    cold, cold_count = score(DOCUMENTS[::-1], "another salt")
    assert (warm, warm_count, cold_count > 8 * 20 + query_count) == (cold, query_count, True)
    assert query_count < 40

    before = scored.metric('dsas_scorer_tokens_total{kind="cached"')
    reply = ask(scored, ASKED | {"cache_salt": "lists"})
    assert column(reply, "score") == warm[::-1]
    assert scored.metric('dsas_scorer_tokens_total{kind="cached"') - before == cold_count - query_count
    spans = scored.render(**ASKED)["spans"]["paragraphs"]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == spans[-1][1] - spans[0][0]


def test_a_small_cache_is_private_to_the_key_and_changes_no_result_by_eviction(checkpoint):
    flags = ["--scorer", SMALL_MODEL, "--quant", "int8", "--cache-size", "128MiB", "--api-key", "one,two"]
    with Server(checkpoint("qwen3"), *flags) as server:
        for key in ("two", "one"):
            server.headers["Authorization"] = f"Bearer {key}"
            assert rerank(server, DOCUMENTS[4:6])[1]["prompt_tokens_details"]["cached_tokens"] == 0
        # Each list needs several windows, and its long document several chunks.
        lists = [[*DOCUMENTS, *BUS_LINES[start : start + 12], " ".join(BUS_LINES[:30])] for start in range(0, 24, 6)]
        alone = [rerank(server, documents)[0] for documents in lists]
        assert [scores.index(max(scores)) for scores in alone] == [5] * 4
        with ThreadPoolExecutor(4) as pool:
            assert [scores for scores, _ in pool.map(lambda documents: rerank(server, documents), lists)] == alone


def test_beta_gates_the_served_model(scored):
    plain, damped = ask(scored, mode="off"), ask(scored, beta=0.25, explain=True)
    assert column(damped, "gate") == [0.25 if aside else 1 for aside in column(ask(scored), "set_aside")]
    assert [layer["layer"] for layer in damped["dsas"]["layers"]] == list(range(15, 30))
    assert logprobs(plain) != logprobs(damped) != logprobs(ask(scored, beta=0.5))
    assert ask(scored, beta=1)["choices"] == plain["choices"]


@pytest.mark.parametrize("question", ["Give me a summary of the bakeries.", "Which bakery has the most workers?"])
def test_a_broad_request_keeps_everything(scored, question):
    request = ASKED | {"messages": user(question)}
    reply = ask(scored, request, attention=True)
    assert (reply["dsas"]["reason"], any(column(reply, "set_aside"))) == ("broad_request", False)
    assert len(reply["dsas"]["attention"]["paragraphs"]) == 8
    assert reply["choices"] == ask(scored, request)["choices"] == ask(scored, request, mode="off")["choices"]


def test_a_follow_up_is_scored_with_the_turns_before_it(scored):
    def ask_follow_up(name, city, _):
        turns = [*user(f"Where is {name} Mill?"), {"role": "assistant", "content": f"In {city}."}]
        return ask(scored, ASKED | {"messages": turns + user("How many workers does it have?")})

    replies = {index: ask_follow_up(*PLANTS[index]) for index in (2, 5)}
    for own, other in ((2, 5), (5, 2)):
        assert not column(replies[own], "set_aside")[own]
        assert column(replies[own], "score")[own] > 0.5 > column(replies[other], "score")[own]


@pytest.mark.parametrize(
    "documents", [[" "], DOCUMENTS[5:6], DOCUMENTS[5:6] * 3, [{"title": "é" * 900, "text": "a"}, "b"]]
)
@pytest.mark.parametrize("question", ["", "Why " * 900], ids=["blank", "long"])
def test_unusual_requests_keep_everything(scored, documents, question):
    reply = ask(scored, {"messages": user(question), "documents": documents})
    assert (reply["dsas"]["applied"], any(column(reply, "set_aside"))) == (False, False)


def test_a_long_scoring_blocks_no_stream_and_is_cancelled_on_disconnect(scored):
    scored.await_idle()
    body = json.dumps({"query": QUESTION, "documents": [f"{line} " * 20 for line in BUS_LINES]})
    connection = http.client.HTTPConnection("127.0.0.1", scored.port)
    connection.request("POST", "/v1/rerank", body)
    wait_until(lambda: scored.metric("vllm:num_requests_running") == 1)
    assert len(list(scored.stream(messages=user("Count."), max_tokens=8, ignore_eos=True))) > 8
    assert scored.metric("dsas_requests_in_flight") == 1
    connection.close()
    wait_until(lambda: scored.metric("vllm:num_requests_running") == 0, 20)
