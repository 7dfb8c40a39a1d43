"""A constraint is enforced, or refused before any header. A random model stands in for the worst model."""

import enum
import json
import re
from typing import Annotated, Literal

import jsonschema
import pytest
from harness import CHAT, user
from pydantic import BaseModel, Field, StringConstraints

REQUEST = {"messages": user("Go"), "reasoning_effort": "none", "max_tokens": 400, "temperature": 1, "seed": 1, "n": 8}
FLAG = {"type": "boolean"}
POINT = {"type": "object", "properties": {"x": FLAG}, "required": ["x"]}
LOOK_AHEAD = {"type": "string", "pattern": "^(?!a)[a-c]$", "maxLength": 2}


def wrap_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def create_object(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def create_tool(name, parameters, **options):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **options}}


def generate_contents(server, fields):
    choices = server.chat(**REQUEST | fields)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["message"]["content"] for choice in choices]


def get_refusal(server, fields):
    reply = server.call(CHAT, REQUEST | fields | {"stream": True})
    assert reply.status == 400, reply.text
    return reply.json["error"]


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": POINT},
        {"guided_json": json.dumps(POINT)},
        {"json_schema": POINT},
        {"structured_outputs": {"json": POINT, "disable_any_whitespace": True}},
        {"response_format": {"type": "json_object", "schema": POINT}},
        {"response_format": {"type": "json_schema", "schema": POINT}},
    ],
)
def test_each_spelling_of_a_schema_is_enforced(tiny, fields):
    assert set(generate_contents(tiny, fields)) == {'{"x": true}', '{"x": false}'}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["a/b", "a/b (c)", 'é\n"']}, r'a/b|a/b \(c\)|é\n"'),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_regex": "[0-9]{2}/[a-c]"}, "[0-9]{2}/[a-c]"),
        ({"regex": "^x{1,3}$"}, "x{1,3}"),
        ({"structured_outputs": {"regex": "x{1,3}"}}, "x{1,3}"),
    ],
)
def test_choices_and_regular_expressions_are_enforced(tiny, fields, pattern):
    completion = tiny.post("/v1/completions", {"prompt": "Go", "n": 8, "seed": 1, "max_tokens": 30} | fields)
    texts = generate_contents(tiny, fields) + [choice["text"] for choice in completion["choices"]]
    assert all(re.fullmatch(pattern, text) for text in texts) and len(set(texts)) > 1


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    indoor: bool


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    size: Size | None = None


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    others: Annotated[list[Cat | Dog], Field(max_length=2)]
    stock: dict[Size, bool]
    tags: Annotated[dict[Annotated[str, StringConstraints(pattern="^[a-c]$")], bool], Field(max_length=2)]
    partner: "Owner | None" = None


BASE = {"$defs": {"base": POINT}}
CLOSED_SCHEMAS = {
    "pydantic": (Owner.model_json_schema(), "pet others stock tags partner kind indoor size s l a b c"),
    "inheritance": (BASE | {"allOf": [{"$ref": "#/$defs/base"}, create_object(["y"], y=FLAG)]}, "x y"),
    "nested conjunction": (
        {"allOf": [create_object(["p"], p=POINT), create_object(p=create_object(["y"], y=FLAG))]},
        "p x y",
    ),
    "required in branches": (
        create_object(a=FLAG, b=FLAG) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        "a b",
    ),
    "exhausted pattern": (create_object(a=FLAG, b={}) | {"patternProperties": {"^(a|b)$": {"const": True}}}, "a b"),
    "exhausted pattern, closed": (POINT | {"patternProperties": {"^x$": FLAG}, "additionalProperties": False}, "x"),
    "enum of keys": ({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": FLAG}, "a b"),
    "optional as zod 3 writes it": (create_object(["a"], a={"anyOf": [{"not": {}}, FLAG]}), "a"),
}


@pytest.mark.parametrize("name", CLOSED_SCHEMAS)
def test_answers_are_valid_and_have_only_listed_keys(tiny, name):
    schema, expected_keys = CLOSED_SCHEMAS[name]
    for content in generate_contents(tiny, wrap_schema(schema) | {"max_tokens": 3000}):
        jsonschema.validate(json.loads(content), schema)
        assert set(re.findall(r'"([^"]*)": ', content)) <= set(expected_keys.split())


@pytest.mark.parametrize(
    "key_schema", [{"type": "string"}, {"type": "string", "pattern": "^k[0-9]$"}, {"maxLength": 2}]
)
def test_a_record_is_accepted(tiny, key_schema):
    schema = {"type": "object", "propertyNames": key_schema, "additionalProperties": FLAG}
    schema |= {"minProperties": 1, "maxProperties": 2}
    for content in generate_contents(tiny, wrap_schema(schema) | {"max_tokens": 3000}):
        jsonschema.validate(json.loads(content), schema)


def create_branches(index):
    return {"anyOf": [create_object([f"a{index}"]), create_object([f"b{index}"])]}


REFUSALS = [
    (wrap_schema(create_object(code=LOOK_AHEAD)), "response_format", "#/properties/code/pattern: look-around"),
    ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json", "uniqueItems"),
    ({"guided_json": "{"}, "guided_json", "not a JSON object"),
    ({"guided_regex": "(?=a)b"}, "guided_regex", "look-around"),
    ({"guided_choice": []}, "guided_choice", "must not be empty"),
    ({"guided_grammar": 'root ::= "a"'}, "guided_grammar", "not supported"),
    ({"structured_outputs": {"grammar": 'root ::= "a"'}}, "structured_outputs.grammar", "not supported"),
    ({"structured_outputs": {"choices": ["a"]}}, "structured_outputs.choices", "unknown field"),
    (wrap_schema(POINT) | {"guided_choice": ["a"]}, "guided_choice", "cannot be combined with `response_format`"),
    ({"response_format": {"type": "json_schema", "json_schema": POINT}}, "response_format.json_schema", "no `schema`"),
    (wrap_schema(create_object(**{f"p{index}": {} for index in range(3000)})), "response_format", "3000 optional"),
    (wrap_schema({"allOf": [create_branches(index) for index in range(12)]}), "response_format", "4096 alternatives"),
    (wrap_schema({"oneOf": [POINT, create_object(y=FLAG)]}), "response_format", "oneOf"),
    ({"tools": [create_tool("find", create_object(code=LOOK_AHEAD), strict=True)]}, "tools", '"find".*look-around'),
]


@pytest.mark.parametrize(("fields", "param", "cause"), REFUSALS, ids=[cause for *_, cause in REFUSALS])
def test_a_refusal_names_the_field_and_the_cause(tiny, fields, param, cause):
    error = get_refusal(tiny, fields)
    assert error["param"] == param and re.search(cause, error["message"]), error


def test_a_non_strict_tool_is_held_to_what_can_be_enforced(tiny):
    parameters = create_object(["code", "flags"], code=LOOK_AHEAD)
    parameters["properties"]["flags"] = {"type": "array", "items": FLAG, "uniqueItems": True, "maxItems": 2}
    tools = [create_tool("find", parameters)]
    beside_strict = REQUEST | {"tools": [*tools, create_tool("move", POINT, strict=True)], "max_tokens": 2}
    assert tiny.call(CHAT, beside_strict).status == 200
    for choice in tiny.chat(**REQUEST, tools=tools, tool_choice="required", parallel_tool_calls=False)["choices"]:
        arguments = json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])
        assert list(arguments) == ["code", "flags"] and len(arguments["code"]) <= 2
