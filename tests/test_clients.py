"""The real clients, running the manual's own snippets, and a fuzzer driven by `openapi.yaml`."""

import json
import os
import re
import subprocess
import sys

import openai
import pydantic
import pytest
from harness import EXAMPLE, ROOT, SMALL_MODEL, Server, user

SNIPPETS = re.findall(r"^## (.+?)\n.*?```(\w+)\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.M | re.S)
INTERPRETERS = {"python": [sys.executable, "-"], "js": ["node", "--input-type=module", "-"]}


def run(server, language, code):
    code = code.replace("http://127.0.0.1:8000", server.url)
    # LiteLLM would otherwise fetch a price list.
    environment = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    options = {"capture_output": True, "text": True, "timeout": 300, "cwd": ROOT / "target/node", "env": environment}
    result = subprocess.run(INTERPRETERS[language], input=code, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module", params=["local", "upstream"])
def server(request, real):
    """`TEST_UPSTREAM` names another engine to run these tests through."""
    if request.param == "local":
        yield real
        return
    upstream = os.environ.get("TEST_UPSTREAM", real.url)
    with Server(SMALL_MODEL, "--upstream", upstream, "--scorer", SMALL_MODEL, "--quant", "int8") as proxy:
        yield proxy


def test_the_manual_covers_five_clients():
    assert len(SNIPPETS) == 5


@pytest.mark.parametrize(("_name", "language", "code"), SNIPPETS, ids=[snippet[0] for snippet in SNIPPETS])
def test_a_snippet_answers_and_reads_the_scores(server, real, _name, language, code):
    answer, scores = run(server, language, code).strip().rsplit("\n", 1)
    assert "Porto" in answer
    scores = json.loads(scores)
    assert (len(scores), sum(scores) == pytest.approx(1) if server is real else max(scores) > 0.5) == (2, True)


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


TWO_CHOICES = EXAMPLE | {
    "n": 2,
    "temperature": 1,
    "seed": 3,
    "logprobs": True,
    "stream_options": {"include_usage": True},
}


def essentials(reply):
    choices = [(c["message"]["content"], c["finish_reason"], len(c["logprobs"]["content"])) for c in reply["choices"]]
    return choices, reply["dsas"], reply["usage"]["total_tokens"]


def test_the_stream_helpers_assemble_two_choices(server, client):
    expected = essentials(server.chat(**TWO_CHOICES))
    request = {name: value for name, value in TWO_CHOICES.items() if name != "documents"}
    with client.chat.completions.stream(**request, extra_body={"documents": EXAMPLE["documents"]}) as stream:
        assert essentials(stream.until_done().current_completion_snapshot.model_dump()) == expected
    code = f"""import OpenAI from "openai";
        const client = new OpenAI({{ baseURL: "http://127.0.0.1:8000/v1", apiKey: "unused" }});
        console.log(JSON.stringify(await client.chat.completions.stream({json.dumps(TWO_CHOICES)}).finalChatCompletion()));"""
    assert essentials(json.loads(run(server, "js", code))) == expected


class Plant(pydantic.BaseModel):
    coastal: bool


def test_the_python_client_parses_schemas_tools_and_errors(client):
    request = {"model": "default", "messages": user("Is Porto coastal?"), "temperature": 0, "max_tokens": 64}
    assert isinstance(client.chat.completions.parse(**request, response_format=Plant).choices[0].message.parsed, Plant)
    tools = {"tools": [openai.pydantic_function_tool(Plant)], "tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(**request, **tools) as stream:
        assert isinstance(
            stream.get_final_completion().choices[0].message.tool_calls[0].function.parsed_arguments, Plant
        )
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**request, extra_body={"dsas": {"beta": 2}})
    assert refusal.value.param == "dsas.beta"
    (model,) = client.models.list()
    assert client.models.retrieve(model.id) == model


def test_schemathesis_finds_no_server_error(checkpoint, tmp_path):
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    options = ["--checks", checks, "--max-examples", "40", "--seed", "1", "--phases", "examples,coverage,fuzzing"]
    with Server(checkpoint("qwen3"), "--scorer", "self", "--max-context", 300) as server:
        assert server.call("/openapi.yaml").text == (ROOT / "openapi.yaml").read_text()
        command = [sys.executable, "-m", "schemathesis.cli", "run", str(ROOT / "openapi.yaml"), "--url", server.url]
        result = subprocess.run(command + options, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr
        assert server.metric('dsas_requests_total{outcome="ok",route="/v1/chat/completions"') > 0
