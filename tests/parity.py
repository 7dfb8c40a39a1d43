"""Holds a served model against the reference implementation."""

import statistics
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from unittest.mock import patch

import dsas_reference
from harness import EXAMPLE

KNOBS = ("alpha", "beta", "top_k", "layer_fraction", "cgw", "ras")


@dataclass
class Comparison:
    tokens: int
    gate_error: float
    logprob_error: float
    mean_logprob_error: float
    answer_error: float
    # Over all layers, the paragraphs that are key paragraphs on one side only.
    changed_decisions: int
    # By token, of the reference's most likely first tokens.
    logprobs: dict


def long_documents(copies):
    return [document | {"title": f"Copy {copy}"} for copy in range(copies) for document in EXAMPLE["documents"]]


def first_logprobs(server, request, tokens):
    """Forces each token in turn. One that opens reasoning has no log-probability in a reply, and is left out."""
    fields = {"max_tokens": 1, "ignore_eos": True, "logprobs": True}
    replies = {token: server.chat(**request, **fields, logit_bias={token: 100})["choices"][0] for token in tokens}
    return {token: entry["logprob"] for token, reply in replies.items() for entry in reply["logprobs"]["content"]}


def steering_effect(server, documents, steered):
    """How far each of a steered comparison's log-probabilities is from the unsteered one."""
    request = {"messages": EXAMPLE["messages"], "documents": documents, "dsas": {"mode": "off"}}
    plain = first_logprobs(server, request, steered.logprobs)
    return [abs(plain[token] - logprob) for token, logprob in steered.logprobs.items()]


def spelt(token):
    """A token's text in /v1/completions."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + repr(token)[2:-1]


def classify_paragraphs(gates):
    """RAS's decisions: true for a key paragraph."""
    return [gate > sum(gates) / len(gates) for gate in gates]


@contextmanager
def fix_ras_decisions(layers):
    """Makes the reference use its own gates with the RAS decisions of `layers`, which the server reported.

    A decision is a threshold on a gate, so rounding can flip it, which changes a factor by up to 1 - beta.
    """
    decisions = (classify_paragraphs(layer["gates"]) for layer in layers)
    reference_factors = dsas_reference.factors

    def compute_factors(gates, paragraphs, question, length, params):
        table = reference_factors(gates, paragraphs, question, length, replace(params, ras=False))
        is_key = next(decisions)
        for row, row_span in enumerate(paragraphs):
            for column, column_span in enumerate(paragraphs[:row]):
                if params.ras and is_key[row] != is_key[column]:
                    table[slice(*row_span), slice(*column_span)] = min(gates[row], gates[column])
        return table

    with patch.object(dsas_reference, "factors", compute_factors):
        yield


def compare(server, model, documents, dsas, answer_tokens=6, fixed_decisions=False, compared_token_count=20):
    request = {"messages": EXAMPLE["messages"], "documents": documents, "dsas": dsas | {"explain": True}}
    rendered = server.render(**request)
    knobs = None if dsas.get("mode") == "off" else {name: dsas[name] for name in KNOBS if name in dsas}
    oracle_request = {"tokens": rendered["token_ids"], "spans": rendered["spans"], "dsas": knobs}
    reply = server.chat(**request, max_tokens=answer_tokens, ignore_eos=True, logprobs=True)
    layers, tokens = reply["dsas"]["layers"], reply["choices"][0]["logprobs"]["content"]
    with fix_ras_decisions(layers) if fixed_decisions else nullcontext():
        expected = dsas_reference.run(str(model), oracle_request, answer_tokens)
    assert [layer["layer"] for layer in layers] == [layer["layer"] for layer in expected["layers"]]

    def pair_paragraphs(transform):
        for actual, reference in zip(layers, expected["layers"], strict=True):
            yield from zip(transform(actual["gates"]), transform(reference["gates"]), strict=True)

    top = dict(zip(expected["top_tokens"], expected["top_logprobs"], strict=True))
    ours = first_logprobs(server, request, list(top)[:compared_token_count])
    errors = [abs(logprob - top[token]) for token, logprob in ours.items()]
    # A token is known here only by its text, so the reference's tokens are forced to learn theirs.
    forced = {"prompt": [1], "max_tokens": 1, "ignore_eos": True, "logprobs": 0, "temperature": 0}
    replies = [server.post("/v1/completions", forced | {"logit_bias": {token: 100}}) for token in expected["greedy"]]
    greedy = [reply["choices"][0]["logprobs"]["tokens"][0] for reply in replies]
    return Comparison(
        tokens=len(rendered["token_ids"]),
        gate_error=max((abs(actual - reference) for actual, reference in pair_paragraphs(list)), default=0),
        logprob_error=max(errors),
        mean_logprob_error=statistics.mean(errors),
        answer_error=sum(spelt(bytes(token["bytes"])) != text for token, text in zip(tokens, greedy, strict=True)),
        changed_decisions=sum(actual != reference for actual, reference in pair_paragraphs(classify_paragraphs)),
        logprobs=ours,
    )
