"""`dsas eval`."""

import json
import random
import shutil

import pytest
from harness import SMALL_MODEL, dsas
from test_focus import DOCUMENTS, PLANTS

QUESTIONS = [(f"In which city is {name} Mill?", city, f"{name} Mill") for name, city, _ in PLANTS[4:]]


def ours(question, answer, title):
    return {
        "question": question,
        "answers": [answer],
        "documents": [d | {"supporting": d["title"] == title} for d in DOCUMENTS],
    }


def hotpot(question, answer, title):
    context = [[d["title"], d["text"].replace(". ", ".| ").split("|")] for d in DOCUMENTS]
    return {"_id": "x", "question": question, "answer": answer, "context": context, "supporting_facts": [[title, 0]]}


def musique(question, answer, title):
    paragraphs = [
        {"title": d["title"], "paragraph_text": d["text"], "is_supporting": d["title"] == title} for d in DOCUMENTS
    ]
    return {
        "id": "x",
        "question": question,
        "answer": "elsewhere",
        "answer_aliases": [answer],
        "paragraphs": paragraphs,
    }


def longbench(question, answer, _title):
    context = "".join(f"Passage {number}:\n{d['title']}\n{d['text']}\n" for number, d in enumerate(DOCUMENTS, 1))
    return {"_id": "x", "input": question, "answers": [answer], "context": context, "all_classes": None}


def lines(shape):
    return "".join(json.dumps(shape(*question), ensure_ascii=False) + "\n" for question in QUESTIONS)


@pytest.fixture
def evaluate(tmp_path):
    def run(data, *flags, name="set.jsonl", model=SMALL_MODEL, status=0):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        command = ["eval", tmp_path / name, "--model", model, "--json", "--output", tmp_path / "out.jsonl", *flags]
        output, errors = dsas(*command, status=status)
        return errors if status else [json.loads(line) for line in output.splitlines()]

    return run


def test_the_figures_follow_from_the_answers_and_a_stopped_run_goes_on(evaluate, profile, tmp_path):
    journal = tmp_path / "out.jsonl"
    rows = evaluate(lines(ours), "--profile", profile)
    assert [(row["mode"], row["questions"]) for row in rows] == [("off", 4), ("paper", 4), ("focus", 4)]
    assert rows[2]["f1_gain"]["mean"] == pytest.approx(rows[2]["f1"] - rows[0]["f1"])
    assert (rows[2]["evidence_in_top_four"], rows[0]["first_token_seconds"] > 0) == (100, True)

    # Planted answers show that what was kept is judged, and not asked again. `off` is asked after `paper`.
    kept = [json.loads(line) for line in journal.read_text().splitlines()]
    for entry, answer in zip(kept[1::3], ["the BRNO!", "Cork, Ireland", "Lisbon", "Malmö"], strict=True):
        entry["result"]["answer"] = answer
    journal.write_text("".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in kept)[:-40])
    again = evaluate(lines(ours), "--profile", profile)
    assert (again[0]["em"], again[0]["f1"]) == (50, pytest.approx(100 * (1 + 2 / 3 + 0 + 1) / 4))
    assert again[0]["contains"] == 75
    assert again[2]["contains_gain"]["mean"] == again[2]["contains"] - 75
    assert (again[2]["f1"], len(journal.read_text().splitlines())) == (rows[2]["f1"], 12)

    shutil.copy(profile, tmp_path / "own.json")
    for plain, gain in (("wrong", 100), (None, None)):
        for number, entry in enumerate(kept):
            right = QUESTIONS[number // 3][1]
            entry["result"]["answer"] = right if number % 3 != 1 else plain or right
        journal.write_text("".join(json.dumps(entry) + "\n" for entry in kept))
        recording = ["--profile", tmp_path / "own.json", "--record-gain"]
        assert "needs 50 questions" in evaluate(lines(ours), *recording, status=1)
        evaluate(lines(ours) * 13, *recording)
        assert json.loads((tmp_path / "own.json").read_text())["gain"] == gain


def test_every_format_and_encoding_makes_the_same_requests(evaluate, checkpoint, tmp_path):
    options = {"model": checkpoint("qwen3")}
    clean = evaluate(lines(ours), **options)
    asked = (tmp_path / "out.jsonl").read_bytes()
    saved = [lines(ours).replace("\n", "\r\n").encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")]
    for data in [*saved, lines(musique), json.dumps([hotpot(*question) for question in QUESTIONS], indent=1)]:
        assert evaluate(data, **options) == clean
    assert evaluate(lines(longbench), **options)[0] == clean[0] | {"evidence_in_top_four": None, "evidence_kept": None}
    assert (tmp_path / "out.jsonl").read_bytes() == asked


def test_the_report_draws_every_study(evaluate, checkpoint, tmp_path):
    studies = ["--studies", "rerank,flows,ablations,knobs,count,position", "--limit", 2, "--warm"]
    studies += ["--scorer", "self"]
    assert "too few other documents" in evaluate(lines(ours), *studies, model=checkpoint("qwen3"), status=1)
    rows = evaluate(lines(ours) * 2, *studies, name="<b>.jsonl", model=checkpoint("qwen3"))
    assert [(row["mode"], row["seconds"]) for row in rows[:3]] == [("off", None), ("paper", None), ("rerank", None)]
    report = (tmp_path / "out.html").read_text()
    assert (report.count("<svg"), "NaN" in report, "<b>" in report) == (8 + 2 + 1 + 3 + 1 + 1, False, False)
    kept = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert {len(entry["result"]["paragraphs"]) for entry in kept} == {5, 8, 10, 20, 30}

    # Planted answers of different F1 show that each point is paired with `off` on the same documents.
    chance = random.Random(0)
    for entry in kept:
        entry["result"]["answer"] = "Brno Cork" + " or" * chance.randrange(100)
    (tmp_path / "out.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in kept))
    rows = evaluate(lines(ours) * 2, *studies, model=checkpoint("qwen3"))
    plain = {row["variation"]: row["f1"] for row in rows if row["mode"] == "off"}
    steered = [row for row in rows if row["mode"] == "paper"]
    # One supporting document in the middle of 20 is the same request in `count` and in `position`.
    assert (len(set(plain.values())), len(steered)) == (1 + 4 + 3 - 1, 1 + 4 + 12 + 4 + 3)
    for row in steered:
        assert row["f1_gain"]["mean"] == pytest.approx(row["f1"] - plain.get(row["variation"], plain[None]))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "holds no questions"),
        (lines(ours) + "{oops", "line 5"),
        (lines(ours) + '{"question": "Why?", "answer": "x"}', "question 5: it has no `documents`"),
        ('{"question": "Why?", "documents": [{"text": "a"}]}', "question 1: it has no answer"),
        (lines(ours).encode("latin-1"), "not valid UTF-8"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_bad_file_is_refused_before_the_model_loads(evaluate, data, cause):
    assert cause in evaluate(data, model="/no/such/model", status=1)


def test_common_row_shapes_are_read(evaluate, checkpoint):
    documents = [{"text": "It opened in Leeds in 1998."}]
    columns = {
        "context": {"title": ["Mill", "Bus"], "sentences": [["It is in Leeds."], ["It is late."]]},
        "supporting_facts": {"title": ["Mill"], "sent_id": [0]},
    }
    shapes = [
        {"answer": "Leeds", "answers": None, "documents": documents},
        {"answer": 1998, "documents": documents},
        {"answers": ["Leeds"], "documents": ["It is in Leeds.", "It is late."]},
        {"answer": "Leeds", **columns},
    ]
    data = "".join(json.dumps({"question": "Where is the mill?"} | shape) + "\n" for shape in shapes)
    (row,) = evaluate(data, "--modes", "off", model=checkpoint("qwen3"))
    assert (row["questions"], row["evidence_in_top_four"]) == (4, 100)
    blank = json.dumps({"question": "Where?", "answer": " ", "documents": documents})
    assert "question 5: it has no answer to compare with" in evaluate(data + blank, status=1)


def test_calibration_readings_are_keyed_by_quantisation(checkpoint, tmp_path):
    def count_readings(*flags):
        dsas("calibrate", "--model", checkpoint("qwen3"), "--generated", 8, "--output", tmp_path / "p.json", *flags)
        return len((tmp_path / "p.readings.jsonl").read_text().splitlines())

    count = count_readings()
    assert (count_readings(), count_readings("--quant", "int8")) == (count, 2 * count)


def test_another_file_is_not_taken_for_the_output(evaluate, tmp_path):
    (tmp_path / "out.jsonl").write_text("my notes")
    assert "line 1 is not a result" in evaluate(lines(ours), status=1)
    assert (tmp_path / "out.jsonl").read_text() == "my notes"


def test_a_question_past_the_context_is_left_out(evaluate, checkpoint):
    long = json.dumps(ours("Why? " * 9000, "x", "")) + "\n"
    assert [row["questions"] for row in evaluate(long + lines(ours), model=checkpoint("qwen3"))] == [4, 4, 4]
    assert "no question of" in evaluate(long, model=checkpoint("qwen3"), status=1)
