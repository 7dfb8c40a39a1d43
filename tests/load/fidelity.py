"""How far a quantised model's answers are from the unquantised ones, on a file of questions with documents.

    PYTHONPATH=tests python3 tests/load/fidelity.py QUESTIONS.jsonl COUNT MODEL [FLAG...]

Both servers answer greedily in mode `paper`, and are compared at each token up to the first where they differ.
The KL divergence is over the tokens in both top twenties, with all others pooled as one.
"""

import json
import math
import statistics
import sys
from pathlib import Path

from harness import Json, Server, user


def answer(server: Server, question: Json) -> list[dict[bytes, float]]:
    """Each position's most likely tokens, best first."""
    fields = {"documents": question["documents"], "max_tokens": 40, "logprobs": True, "top_logprobs": 20}
    reply = server.chat(messages=user(question["question"]), dsas={"mode": "paper"}, **fields)
    tokens = reply["choices"][0]["logprobs"]["content"]
    return [{bytes(top["bytes"]): math.exp(top["logprob"]) for top in token["top_logprobs"]} for token in tokens]


def divergence(exact: dict[bytes, float], rough: dict[bytes, float]) -> float:
    pairs = [(exact[token], rough[token]) for token in exact if token in rough]
    pairs.append((max(1 - sum(p for p, _ in pairs), 1e-9), max(1 - sum(q for _, q in pairs), 1e-9)))
    return sum(p * math.log(p / q) for p, q in pairs)


def main(path: str, count: str, model: str, *flags: str) -> None:
    divergences, agreements = [], []
    with Server(model, "--cache-size", "2GiB") as exact, Server(model, "--cache-size", "2GiB", *flags) as rough:
        for question in map(json.loads, Path(path).read_text().splitlines()[: int(count)]):
            for first, second in zip(answer(exact, question), answer(rough, question), strict=False):
                divergences.append(divergence(first, second))
                agreements.append(next(iter(first)) == next(iter(second)))
                if not agreements[-1]:
                    break
            mean, same = statistics.mean(divergences), statistics.mean(agreements)
            print(f"{len(agreements)} tokens: mean KL {mean:.4f}, same top token {same:.1%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
