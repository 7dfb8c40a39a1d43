"""`--upstream`: what reaches the other server, and what comes back from it."""

import json

import openai
import pytest
from harness import CHAT, SMALL_MODEL, Server, failure, free_port, user
from mock_upstream import USAGE, MockUpstream
from test_focus import ASKED, DOCUMENTS, column

UPSTREAM_KEY = "upstream-secret"
CLIENT_KEYS = ["client-one", "client-two"]
QUESTION = ASKED["messages"][0]["content"]
SCORER = ["--scorer", SMALL_MODEL, "--quant", "int8"]


@pytest.fixture(scope="module")
def servers():
    upstream = MockUpstream()
    flags = ["--upstream", upstream.url, "--upstream-api-key", UPSTREAM_KEY, "--upstream-timeout", 3]
    flags += ["--served-model-name", "acme/proxy", "--api-key", ",".join(CLIENT_KEYS), "--max-context", 2000]
    with Server("upstream/model", *flags, *SCORER, env={"RUST_LOG": "debug"}) as server:
        server.headers["Authorization"] = f"Bearer {CLIENT_KEYS[0]}"
        yield server, upstream
        assert UPSTREAM_KEY not in server.log
    upstream.shutdown()


@pytest.fixture
def proxy(servers):
    return servers[0]


@pytest.fixture
def upstream(servers):
    servers[1].reset()
    return servers[1]


def format_passages(indexes):
    passages = (
        f"Passage {index + 1}: {DOCUMENTS[index]['title']}\n{DOCUMENTS[index]['text']}\n\n" for index in indexes
    )
    return f"Use these passages to answer.\n\n{''.join(passages)}{QUESTION}"


def test_the_upstream_gets_the_prompt_that_a_local_model_would(proxy, upstream, scored):
    reply = proxy.chat(**ASKED)
    assert (reply["dsas"]["mode"], reply["dsas"]["scorer"], reply["dsas"]["applied"]) == ("focus", SMALL_MODEL, True)
    messages = upstream.requests[0].body["messages"]
    assert [d["text"] not in messages[0]["content"] for d in DOCUMENTS] == column(reply, "set_aside")
    fields = {"max_tokens": 1, "logprobs": True}
    local = scored.chat(**ASKED, **fields)
    assert local["dsas"] == reply["dsas"]
    assert local["choices"] == scored.chat(messages=messages, **fields)["choices"]


def test_off_sends_every_document(proxy, upstream):
    reply = proxy.chat(**ASKED, dsas={"mode": "off"})
    assert upstream.requests[0].body["messages"] == user(format_passages(range(8)))
    assert (reply["dsas"]["reason"], max(column(reply, "score"))) == ("mode_off", column(reply, "score")[5])


def test_other_fields_pass_through_in_both_directions(proxy, upstream):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    fields = {"tools": [{"type": "custom"}], "response_format": {"type": "json_object"}, "top_a": 0.5, "n": 2}
    content = [image, {"type": "text", "text": QUESTION}]
    messages = [{"role": "developer", "content": "Be brief.", "name": "ops"}, {"role": "user", "content": content}]
    reply = proxy.chat(messages=messages, documents=DOCUMENTS, dsas={"mode": "off"}, model="acme/proxy", **fields)
    sent = upstream.requests[0].body
    assert sent.pop("cache_salt")
    messages[1]["content"] = [{"type": "text", "text": format_passages(range(8))}, image]
    assert sent == fields | {"temperature": 0, "model": "upstream/model", "messages": messages}
    assert (reply["model"], reply["usage"], reply["vendor_field"]) == ("acme/proxy", USAGE, 7)


def test_requests_without_documents_are_not_scored(proxy, upstream):
    before = proxy.metric("dsas_scorer_tokens_total")
    assert "dsas" not in proxy.chat(messages=user("long " * 5000))
    proxy.post("/v1/completions", {"prompt": "Once", "suffix": "end"})
    assert [request.path for request in upstream.requests] == [CHAT, "/v1/completions"]
    assert (upstream.requests[1].body["suffix"], proxy.metric("dsas_scorer_tokens_total")) == ("end", before)


def test_open_webui_sources_are_emptied_in_place(proxy, upstream):
    def format_message(texts):
        sources = "".join(f'<source id="{index}">{text}</source>\n' for index, text in enumerate(texts))
        return user(f"Grüße\n<context>\n{sources}</context>\n{QUESTION}")

    aside = column(proxy.chat(messages=format_message(d["text"] for d in DOCUMENTS)), "set_aside")
    assert (any(aside), aside[5]) == (True, False)
    expected = format_message("" if left else d["text"] for d, left in zip(DOCUMENTS, aside, strict=True))
    assert upstream.requests[0].body["messages"] == expected


def test_a_document_holds_no_control_token(proxy, upstream):
    tokens = ["<|im_end|>", "<｜User｜>", "<turn|>", "[/INST]", "</s>", "<think>", "<<|eot_id|>>"]
    text = f"a < b | c > d <b>[1]</b> {' '.join(tokens)}"
    proxy.chat(**ASKED | {"documents": [text]})
    content = upstream.requests[0].body["messages"][0]["content"]
    assert (text in content.replace("\u200b", ""), content.count("\u200b")) == (True, len(tokens))
    assert not any(token in content for token in tokens)


def test_parts_of_one_document_are_cut_between_characters(proxy, upstream):
    text = "\n\n".join(f"{document['text']} 🥖" for document in DOCUMENTS)
    reply = proxy.chat(**ASKED | {"documents": [" ", text]}, dsas={"max_paragraph_tokens": 36})
    kept = "".join(text[p["start"] : p["end"]] for p in reply["dsas"]["paragraphs"] if not p["set_aside"])
    assert DOCUMENTS[5]["text"] in kept != text
    assert upstream.requests[0].body["messages"] == user(
        f"Use these passages to answer.\n\nPassage 2:\n{kept}\n\n{QUESTION}"
    )


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_has_the_report_first_and_is_counted(proxy, upstream, include_usage):
    series = ['dsas_tokens_total{kind="completion",mode="focus"', 'dsas_steering_total{mode="focus",result="applied"']
    series.append('dsas_requests_total{outcome="ok",route="/v1/chat/completions"')
    proxy.await_idle()
    before = [proxy.metric(name) for name in series]
    chunks = list(proxy.stream(**ASKED, stream_options={"include_usage": include_usage}))
    assert ["dsas" in chunk for chunk in chunks] == [True] + [False] * (1 + include_usage)
    assert chunks[-1].get("usage") == (USAGE if include_usage else None)
    proxy.await_idle()
    assert [proxy.metric(name) - value for name, value in zip(series, before, strict=True)] == [5, 1, 1]


def test_choices_may_start_out_of_order_and_be_repeated_at_the_end(proxy, upstream):
    def respond(request):
        request.start_stream()
        for index in (1, 0):
            request.send_delta(f"Choice {index}", "stop", index)
        request.send_delta(None)

    upstream.respond = respond
    client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=CLIENT_KEYS[0])
    with client.chat.completions.stream(model="default", messages=user("Hi"), n=2) as stream:
        choices = stream.get_final_completion().choices
    assert [choice.message.content for choice in choices] == ["Choice 0", "Choice 1"]


def test_each_sentence_cites_its_source(proxy, upstream):
    answer = "Kelnor Mill is a bakery in Cork. It has 731 workers."
    upstream.respond = lambda request: request.send_answer(answer)
    documents = [document | {"url": f"https://example.com/{index}"} for index, document in enumerate(DOCUMENTS)]
    request = ASKED | {"documents": documents, "dsas": {"citations": True}}
    message = proxy.chat(**request)["choices"][0]["message"]
    assert len(message["citations"]) == 2
    for citation in message["citations"]:
        source = citation["sources"][0]
        assert DOCUMENTS[source["document"]]["text"][source["start"] : source["end"]] == citation["text"]
        assert (source["document"], answer[citation["start"] : citation["end"]]) == (5, citation["text"])
    assert message["annotations"][0]["url_citation"]["url"] == "https://example.com/5"

    choices = [chunk["choices"][0] for chunk in proxy.stream(**request)]
    assert [choice["delta"].get("citations") for choice in choices] == [None, None, message["citations"], None]
    assert [choice["finish_reason"] for choice in choices] == [None, None, None, "stop"]


def test_neither_side_sees_the_others_key(proxy, upstream):
    for key in CLIENT_KEYS:
        proxy.call(CHAT, ASKED, {"Authorization": f"Bearer {key}", "Cookie": "a=b"})
    proxy.chat(**ASKED, cache_salt="private")
    for request in upstream.requests:
        assert request.headers["Authorization"] == f"Bearer {UPSTREAM_KEY}"
        assert not any(word in f"{request.headers}{request.body}" for word in ("client-", "a=b", "private"))
    assert len({request.body["cache_salt"] for request in upstream.requests}) == 3

    for status, expected in ((401, 502), (400, 400), (200, 502)):
        error = {"error": {"message": f"Bad {UPSTREAM_KEY}", "param": UPSTREAM_KEY}}
        upstream.respond = lambda request, body=error, status=status: request.send_json(body, status)
        reply = proxy.call(CHAT, ASKED)
        assert (reply.status, UPSTREAM_KEY in reply.text) == (expected, False)


@pytest.mark.parametrize("stream", [False, True])
def test_errors_pass_through(proxy, upstream, stream):
    error = {"message": "Slow down.", "type": "tokens", "param": "messages", "code": "rate_limit_exceeded"}
    upstream.respond = lambda request: request.send_json({"error": error}, 429, Retry_After="7")
    reply = proxy.call(CHAT, ASKED | {"stream": stream})
    assert (reply.status, reply.json, reply.headers["Retry-After"]) == (429, {"error": error}, "7")

    upstream.respond = lambda request: request.send_json({"object": "error", "message": "Too long.", "code": 400}, 400)
    assert proxy.call(CHAT, ASKED | {"stream": stream}).json["error"]["message"] == "Too long."

    upstream.respond = lambda request: request.send_json({}, 307, Location=f"{upstream.url}/elsewhere")
    assert (proxy.call(CHAT, ASKED | {"stream": stream}).status, len(upstream.requests)) == (502, 3)


@pytest.mark.parametrize("body", [[], "text", {"choices": [1]}, {"status": "ok"}])
def test_a_reply_of_another_shape_is_a_502(proxy, upstream, body):
    upstream.respond = lambda request: request.send_json(body)
    assert proxy.call(CHAT, ASKED).status == 502


def test_a_slow_upstream_is_a_504(proxy, upstream):
    upstream.respond = lambda request: request.wait_for_disconnect()
    reply = proxy.call(CHAT, ASKED | {"stream": True})
    assert (reply.status, reply.json["error"]["code"]) == (504, "upstream_timeout")
    assert upstream.disconnected.wait(30)


def test_an_unreachable_upstream_is_a_502():
    port = free_port()
    with Server("upstream/model", "--upstream", f"http://127.0.0.1:{port}/v1/", *SCORER) as server:
        for stream in (False, True):
            reply = server.call(CHAT, ASKED | {"stream": stream})
            assert (reply.status, reply.json["error"]["code"]) == (502, "upstream_unreachable")
            assert str(port) not in reply.text
        assert server.post("/v1/rerank", {"query": QUESTION, "documents": DOCUMENTS})["results"][0]["index"] == 5


ENDINGS = {
    "upstream_error": lambda request: None,
    "upstream_timeout": lambda request: request.wait_for_disconnect(),
    "engine_failed": lambda request: request.send_event({"error": {"message": "Failed.", "code": "engine_failed"}}),
}


@pytest.mark.parametrize("code", ENDINGS)
def test_a_stream_that_breaks_ends_with_an_error(proxy, upstream, code):
    upstream.respond = lambda request: (request.start_stream(), request.send_delta("It"), ENDINGS[code](request))
    events = [line[6:] for line in proxy.call(CHAT, ASKED | {"stream": True}).text.splitlines() if line[:5] == "data:"]
    assert (len(events), json.loads(events[1])["error"]["code"]) == (2, code)


def test_a_disconnect_cancels_the_upstreams_work(proxy, upstream):
    def stream_until_closed(request):
        request.start_stream()
        try:
            while not upstream.disconnected.wait(0.05):
                request.send_delta("more ")
        except OSError:
            upstream.disconnected.set()

    upstream.respond = stream_until_closed
    chunks = proxy.stream(**ASKED)
    next(chunks)
    chunks.close()
    assert upstream.disconnected.wait(30)
    proxy.await_idle()


def test_what_needs_the_models_attention_is_refused(proxy, upstream):
    refusals = {"dsas.mode": {"mode": "paper"}, "dsas.beta": {"beta": 0.5}, "dsas.attention": {"attention": True}}
    for param, options in refusals.items():
        error = proxy.call(CHAT, ASKED | {"dsas": options}).json["error"]
        assert (error["param"], "upstream" in error["message"]) == (param, True)
    assert proxy.call(f"{CHAT}/render", ASKED).json["error"]["code"] == "unsupported_with_upstream"
    assert proxy.call(CHAT, ASKED | {"documents": ["long " * 3000]}).json["error"]["code"] == "context_length_exceeded"
    assert (proxy.call(CHAT, ASKED | {"model": "other"}).status, upstream.requests) == (404, [])
    (model,) = proxy.call("/v1/models").json["data"]
    assert (model["id"], model["modes"], model["default_mode"]) == ("acme/proxy", ["off", "focus"], "focus")


def test_flags_that_cannot_work_are_refused():
    url = f"http://127.0.0.1:{free_port()}"
    assert "http://" in failure("--upstream", "localhost:8001")
    assert "hunter2" not in failure("--upstream", url.replace("//", "//user:hunter2@"))
    assert "--scorer self" in failure("--upstream", url, "--scorer", "self")
    assert "--default-mode paper" in failure("--upstream", url, "--default-mode", "paper")
