"""Citations and `/v1/rerank`."""

import pytest
from harness import EXAMPLE, SMALL_MODEL, Server, user
from test_focus import ASKED, DOCUMENTS

QUERY = ASKED["messages"][0]["content"]
CITED = {"dsas": {"mode": "off", "citations": True}, "max_tokens": 24}
LINKED = [d | {"text": "🥖 " + d["text"], "url": f"https://example.com/{d['id']}"} for d in EXAMPLE["documents"]]
QUOTED = [
    "Refunds reach the original payment method within five working days.",
    "🥖 Plant 5 is in Porto and opened in 2017.",
]
# The schema dictates the answer, so that the test does not hang on what a small model would say.
QUOTING = CITED | {
    "messages": user("Quote two sentences."),
    "documents": LINKED,
    "max_tokens": 60,
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": " ".join(QUOTED)}}},
}


def test_each_sentence_cites_the_one_that_it_quotes(real):
    message = real.chat(**QUOTING)["choices"][0]["message"]
    for citation, quoted, index in zip(message["citations"], QUOTED, (0, 5), strict=True):
        source, document = citation["sources"][0], LINKED[index]
        assert quoted[2:] in citation["text"] == message["content"][citation["start"] : citation["end"]]
        assert (source["type"], source["document"], source["id"]) == ("document", index, document["id"])
        assert document["text"][source["start"] : source["end"]] == quoted
        link = {"start_index": citation["start"], "end_index": citation["end"]}
        link |= {"url": document["url"], "title": document["title"]}
        assert {"type": "url_citation", "url_citation": link} in message["annotations"]

    choices = [chunk["choices"][0] for chunk in real.stream(**QUOTING)]
    assert [c["delta"].get("citations") for c in choices] == [None] * (len(choices) - 2) + [message["citations"], None]
    with Server(SMALL_MODEL, "--draft", "false") as server:
        assert server.chat(**QUOTING)["choices"][0]["message"] == message


def test_citing_changes_no_answer(real):
    cited, plain = (real.chat(**EXAMPLE, logprobs=True, dsas={"citations": on})["choices"][0] for on in (True, False))
    assert cited["message"].pop("citations")
    assert cited == plain


def test_without_documents_nothing_is_cited(tiny):
    assert tiny.chat(**CITED, messages=user("Hi"))["choices"][0]["message"]["citations"] == []


@pytest.mark.parametrize("server", ["real", "focused"])
def test_rerank_gives_the_chats_scores_best_first(request, server):
    server = request.getfixturevalue(server)
    scores = [p["score"] for p in server.chat(**ASKED, max_tokens=1, dsas={"mode": "off"})["dsas"]["paragraphs"]]
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        reply = server.post(path, {"query": QUERY, "documents": DOCUMENTS, "top_n": 3, "return_documents": True})
        expected = sorted(enumerate(scores), key=lambda pair: -pair[1])[:3]
        assert [(result["index"], result["relevance_score"]) for result in reply["results"]] == expected
        assert reply["results"][0]["document"] == {"text": DOCUMENTS[expected[0][0]]["text"]}
        assert reply["usage"]["total_tokens"] == len(server.render(**ASKED)["token_ids"])


def test_rerank_scores_a_list_longer_than_the_context_in_windows(profile):
    filler = [f"Bus line {number} runs from the harbour every {number + 4} minutes." for number in range(20)]
    documents = [*filler[:9], " ", *DOCUMENTS, " ".join(filler * 2), *filler[9:]]
    with Server(SMALL_MODEL, "--profile", profile, "--max-context", 256, "--max-rerank-tokens", 3000) as server:
        results = server.post("/v1/rerank", {"query": QUERY, "documents": documents})["results"]
        assert (results[0]["index"], results[-1]) == (15, {"index": 9, "relevance_score": 0})
        assert sorted(result["index"] for result in results) == list(range(len(documents)))
        assert all(0 < result["relevance_score"] <= 1 for result in results[:-1])
        refusals = [
            ("documents", {"documents": filler * 20}),
            ("documents[0]", {"documents": [{"title": "long " * 300, "text": "text"}]}),
            ("query", {"query": "why " * 200}),
            ("query", {"query": " "}),
            ("top_n", {"top_n": 0}),
        ]
        for param, change in refusals:
            reply = server.call("/v1/rerank", {"query": QUERY, "documents": ["a"]} | change)
            assert (reply.status, reply.json["error"]["param"]) == (400, param)
        assert server.post("/v1/rerank", {"query": QUERY, "documents": []})["results"] == []
        server.await_idle()


def test_rerank_ranks_records_by_their_fields(tiny):
    def rerank(documents, **fields):
        return tiny.post("/v1/rerank", {"query": QUERY, "documents": documents, **fields})["results"]

    records = [{"title": d["title"], "body": d["text"], "text": "Same."} for d in DOCUMENTS]
    assert rerank(records, rank_fields=["body", "title"]) == rerank([f"{r['body']}\n{r['title']}" for r in records])
    assert rerank([{"title": d["title"], "body": d["text"]} for d in DOCUMENTS]) == rerank(
        [{"title": d["title"], "text": f"body: {d['text']}"} for d in DOCUMENTS]
    )
    reply = tiny.call("/v1/rerank", {"query": QUERY, "documents": [records[0], {"a": "b"}], "rank_fields": ["body"]})
    assert (reply.status, reply.json["error"]["param"]) == (400, "documents[1]")


def test_a_lone_document_is_scored_for_the_query(real):
    def score(query, documents):
        return [
            result["relevance_score"]
            for result in real.post("/v1/rerank", {"query": query, "documents": documents})["results"]
        ]

    assert 1 > score(QUERY, DOCUMENTS[5:6])[0] > score("Why is the sky blue?", DOCUMENTS[5:6])[0]
    assert score('<context><source id="1">a</source></context> Why?', []) == []
