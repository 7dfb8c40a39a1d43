"""Writes sets for `dsas eval --long-answers` whose requests `focus` must not narrow.

    python3 tests/quality/broad.py FOLDER [QUESTIONS]

Their subjects and wording are not those of the set that `dsas calibrate` has built in.
"""

import json
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

NAMES = "Aurora Borealis Cormorant Dolphin Egret Falcon Gannet Heron Ibis Juniper Kestrel Lapwing".split()
PORTS = "Oslo Gdansk Bilbao Genoa Riga Cadiz Split Varna Brest Aarhus Ghent Izmir".split()
CARGOES = ["timber", "grain", "cement"]
REMARKS = ["The crossing was calm.", "Fog held it up for a day.", "Customs opened two containers.", ""]


@dataclass
class Ship:
    name: str
    port: str
    cargo: str
    tonnes: int


# A request, its answer, and the ships that the answer needs.
Request = tuple[str, str, list[Ship]]


def summary(ships: list[Ship], rng: random.Random) -> Request:
    wordings = ["Sum up the log.", "What happened, in short?", "Recap these voyages.", "Brief me on the fleet's month."]
    return rng.choice(wordings), " ".join(f"{s.name} carried {s.cargo} to {s.port}." for s in ships), ships


def listing(ships: list[Ship], rng: random.Random) -> Request:
    cargo = ships[0].cargo
    alike = [ship for ship in ships if ship.cargo == cargo]
    wordings = ["Which ships carried {}?", "List all vessels loaded with {}.", "I need the name of each {} ship."]
    return rng.choice([*wordings, "Who shipped {}?"]).format(cargo), ", ".join(ship.name for ship in alike), alike


def comparison(ships: list[Ship], rng: random.Random) -> Request:
    word, pick = rng.choice([("heaviest", max), ("lightest", min)])
    wordings = ["Which ship had the {} load?", "Whose cargo was the {}?", "Find the {} shipment and name its vessel."]
    return rng.choice(wordings).format(word), pick(ships, key=lambda ship: ship.tonnes).name, ships


def shortlist(ships: list[Ship], rng: random.Random) -> Request:
    named = ships[: rng.randint(3, 6)]
    names = ", ".join(f"the {ship.name}" for ship in named[:-1]) + f" and the {named[-1].name}"
    if rng.random() < 0.5:
        return f"Where did {names} go?", ", ".join(ship.port for ship in named), named
    return f"Of {names}, which carried more than the others?", max(named, key=lambda ship: ship.tonnes).name, named


def unanswerable(ships: list[Ship], rng: random.Random) -> Request:
    wordings = ["Who is the captain of the {}?", "When was the {} built?", "Where did the Zephyr sail to?"]
    question = rng.choice(wordings).format(ships[0].name) + " If the passages do not say, answer: not stated."
    return question, "not stated", []


def row(kind: Callable[[list[Ship], random.Random], Request], seed: int) -> dict[str, object]:
    rng = random.Random(f"{kind.__name__} {seed}")
    count = rng.randint(7, 12)
    facts = zip(rng.sample(NAMES, count), rng.sample(PORTS, count), rng.sample(range(100, 999), count), strict=True)
    ships = [Ship(name, port, rng.choice(CARGOES), tonnes) for name, port, tonnes in facts]
    question, answer, needed = kind(ships, rng)
    documents = [
        {
            "title": f"Log of the {ship.name}" if seed % 2 else None,
            "text": f"The {ship.name} reached {ship.port} with {ship.tonnes} tonnes of {ship.cargo}. {rng.choice(REMARKS)}",
            "supporting": ship in needed,
        }
        for ship in rng.sample(ships, count)
    ]
    return {"id": f"{kind.__name__}-{seed}", "question": question, "answers": [answer], "documents": documents}


def main() -> None:
    folder, questions = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 50
    folder.mkdir(parents=True, exist_ok=True)
    for kind in (summary, listing, comparison, shortlist, unanswerable):
        rows = (json.dumps(row(kind, seed)) + "\n" for seed in range(questions))
        (folder / f"{kind.__name__}.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    main()
