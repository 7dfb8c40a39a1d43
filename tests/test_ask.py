"""`dsas ask`."""

import json
import re

import pytest
from fpdf import FPDF
from harness import SMALL_MODEL, Server, dsas, free_port
from test_focus import DOCUMENTS

QUESTION = "In which city is Dunhol Mill?"
TEXTS = [document["text"] for document in DOCUMENTS]
NOTES = "# Café notes, 面包店, пекарни\n\n" + "\n\n".join(TEXTS[3:] * 3 + TEXTS[:3]) + "\n"


@pytest.fixture
def ask(real):
    def run(*words, **options):
        output, errors = dsas("ask", QUESTION, *words, "--url", real.url, "--max-tokens", 16, **options)
        return (json.loads(output) if "--json" in words else output), errors

    return run


def cited(reply):
    return next(item for item in reply["evidence"] if any("Graz" in sentence for sentence in item["cited"]))


def pdf(path, pages):
    document = FPDF()
    document.set_font("Helvetica")
    for text in pages:
        document.add_page()
        document.multi_cell(0, 8, text)
    document.output(path)
    return path


def test_it_loads_a_model_and_shows_the_answer_and_its_lines(tmp_path, profile):
    (tmp_path / "notes.md").write_text(NOTES)
    model = ["--model", SMALL_MODEL, "--profile", profile]
    output, errors = dsas("ask", QUESTION, tmp_path / "notes.md", *model, "--max-tokens", 16)
    answer, evidence = output.split("\n\nEvidence (mode paper")
    assert ("Dunhol" in answer, "Loading" in errors) == (True, True)
    assert re.match(r"\):\n  [01]\.\d\d  \S+notes.md:\d+-37", evidence)
    assert re.search(r"  cited\n {8}(.+)", evidence)[1] in NOTES


def test_files_as_people_save_them_give_the_same_evidence(ask, tmp_path):
    path = tmp_path / "notes.md"
    path.write_text(NOTES)
    clean, _ = ask(path, "--json")
    for item in clean["evidence"]:
        assert item["text"] in "\n".join(NOTES.splitlines()[item["line"] - 1 : item["end_line"]])
    windows = NOTES.replace("\n", "\r\n")
    for data in (
        windows.encode(),
        windows.encode("utf-8-sig"),
        windows.encode("utf-16"),
        b"\xfe\xff" + NOTES.encode("utf-16-be"),
    ):
        path.write_bytes(data)
        assert ask(path, "--json")[0] == clean


def test_records_pages_and_standard_input_keep_their_places(ask, tmp_path):
    records = [json.dumps(TEXTS[0]), "", json.dumps({"name": "Elgar", "staff": 66}), json.dumps(DOCUMENTS[2])]
    (tmp_path / "mills.jsonl").write_text("\n".join(records))
    reply, _ = ask(tmp_path / "mills.jsonl", "--json")
    assert (cited(reply)["line"], "name: Elgar\nstaff: 66" in [item["text"] for item in reply["evidence"]]) == (4, True)
    reply, errors = ask(pdf(tmp_path / "mills.pdf", [TEXTS[0], "", TEXTS[2], TEXTS[7]]), "--json")
    assert (cited(reply)["page"], cited(reply)["text"], "left out page 2" in errors) == (3, TEXTS[2], True)
    assert TEXTS[7] in [item["text"] for item in reply["evidence"]]
    assert cited(ask("--json", stdin=TEXTS[2].encode())[0])["file"] == "standard input"


def test_a_pdfs_short_operators_for_a_new_line_lose_no_text(ask, tmp_path):
    document = FPDF()
    document.add_page()
    document.set_font("Helvetica")
    document.text(10, 10, "One")
    document._out("BT 14 TL 30 700 Td (two) Tj (three) ' 0 0 (four) \" ET")
    document.output(tmp_path / "a.pdf")
    assert ask(tmp_path / "a.pdf", "--json")[0]["evidence"][0]["text"].split() == ["One", "two", "three", "four"]


def test_what_a_folder_holds_is_read_or_named(ask, tmp_path):
    (tmp_path / "deep").mkdir()
    files = {
        "deep/a.txt": TEXTS[2].encode(),
        "b.png": b"\x89PNG\0",
        ".env": b"KEY=1",
        "c.txt": b"Malm\xf6",
        "d.pdf": b"%PDF-1.4",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "link").symlink_to(tmp_path)
    reply, errors = ask(tmp_path, "--json")
    assert [item["file"] for item in reply["evidence"]] == [str(tmp_path / "deep/a.txt")]
    causes = {".env": "hidden", "b.png": "binary", "c.txt": "not valid UTF-8", "d.pdf": "PDF", "link": "link"}
    for line, (name, cause) in zip(errors.splitlines(), causes.items(), strict=True):
        assert cause in line.split(f"{name}: ")[1]
    for name, cause in {"b.png": "binary", "absent.txt": "No such file", "scan.pdf": "OCR"}.items():
        pdf(tmp_path / "scan.pdf", [""])
        assert cause in ask(tmp_path / name, status=1)[1].split(f"{name}: ")[1]


def test_escape_codes_do_not_reach_the_terminal(ask, tmp_path):
    codes = "\x1b[2J\x9b31m\x07\u202e"
    (tmp_path / f"{codes}.txt").write_text(f"Dunhol Mill is in {codes}Graz.")
    (tmp_path / f"{codes}.bin").write_bytes(b"\0")
    shown = "".join(ask(tmp_path) + ask(tmp_path / f"{codes}.bin", status=1))
    assert ("[2J" in shown, set(shown) & set("\x1b\x9b\x07\u202e")) == (True, set())
    assert codes in ask(tmp_path, "--json")[0]["evidence"][0]["text"]


def test_too_much_text_gets_the_counts_and_advice(ask, tmp_path):
    (tmp_path / "big.txt").write_text("word " * 9000)
    error = ask(tmp_path, status=1)[1]
    assert all(part in error for part in ("8192 tokens", "45000 characters", "big.txt", "Pass fewer"))


def test_a_servers_key_and_absence_are_explained(checkpoint):
    command = ["ask", QUESTION, "--max-tokens", 1, "--url"]
    assert "cannot reach" in dsas(*command, f"http://127.0.0.1:{free_port()}", stdin=b"text", status=1)[1]
    with Server(checkpoint("qwen3"), "--api-key", "open") as server:
        assert "API key" in dsas(*command, server.url, stdin=b"text", status=1)[1]
        assert "Evidence" in dsas(*command, f"{server.url}/v1", "--api-key", "open", stdin=b"text")[0]
