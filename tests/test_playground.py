"""The page at `/`, in headless Chromium against real servers."""

import shutil
import subprocess
import sys

import pytest
from harness import Server
from playwright.sync_api import expect, sync_playwright
from test_focus import ASKED, DOCUMENTS

MILLS = "\n\n".join(f"# {document['title']}\n{document['text']}" for document in DOCUMENTS)
QUESTION = ASKED["messages"][0]["content"]
expect.set_options(timeout=40_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


def visit(page, server):
    page.goto(server.url)
    expect(page.locator("#model")).to_contain_text("tokens")
    return page.locator(".pane").all()


def ask(page, documents=MILLS, question=QUESTION):
    page.fill("#documents", documents)
    page.fill("#question", question)
    page.press("#question", "Enter")


def rewrite(page, **fields):
    """Changes the page's requests on their way to the real server."""
    page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def test_a_whole_question_by_keyboard(page, focused):
    plain, focus = visit(page, focused)
    rewrite(page, max_tokens=16)
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#count")).to_have_text("(8)")
    expect(page.locator("#question")).to_be_focused()
    ask(page)
    for pane in (plain, focus):
        expect(pane.locator(".status")).to_contain_text("prompt tokens")
        expect(pane.locator(".status")).to_contain_text("First token in")
        expect(pane.locator(".paragraphs li")).to_have_count(8)
    expect(focus.locator(".answer")).to_contain_text("Mill")
    expect(focus.locator(".verdict")).to_contain_text("of 8 paragraphs set aside")
    expect(plain.locator(".set-aside")).to_have_count(0)
    for point in ("focus", "hover"):
        getattr(focus.locator(".cited").first, point)()
        expect(focus.locator("li:not(.set-aside) mark").first).to_be_visible()
        page.focus("#question")
        page.hover("h1")
        expect(focus.locator("mark")).to_have_count(0)

    for scheme, background in (("dark", "rgb(20, 22, 26)"), ("light", "rgb(244, 245, 247)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", background)
    page.set_viewport_size({"width": 340, "height": 700})
    focus.get_by_text("As curl").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_changed_knobs_reach_the_server_and_the_snippets_run(page, tiny):
    _, paper = visit(page, tiny)
    rewrite(page, max_tokens=2)
    for name, value in (("alpha", "3"), ("beta", "0.25"), ("top_k", "4")):
        paper.locator(f"[name={name}]").fill(value)
    with page.expect_request("**/completions") as sent:
        ask(page, MILLS + "\n\nIt's `true`,\n$HOME \\ null")
    assert sent.value.post_data_json["dsas"].items() >= {"mode": "paper", "alpha": 3, "beta": 0.25, "top_k": 4}.items()
    expect(paper.locator("td[title$='gate 0.25']").first).to_be_visible()
    expect(paper.locator("td")).to_have_count(2 * 9)
    for name, interpreter in (("curl", "bash"), ("python", sys.executable)):
        code = paper.locator(f".{name}").text_content()
        output = subprocess.run([interpreter], input=code, capture_output=True, text=True, check=True).stdout
        assert output.count("set_aside") == 9


def test_stop_cancels_the_work(page, real):
    panes = visit(page, real)
    rewrite(page, max_tokens=5000, ignore_eos=True)
    cancelled = 'dsas_requests_total{outcome="cancelled"'
    before = real.metric(cancelled)
    ask(page)
    expect(panes[0].locator(".status")).to_contain_text("First token")
    page.click("#stop")
    expect(page.locator(".status")).to_have_text(["Stopped."] * 2)
    real.await_idle()
    assert real.metric(cancelled) == before + 2


def test_the_key_is_asked_for_and_errors_are_in_words(page, checkpoint):
    with Server(checkpoint("qwen3"), "--api-key", "sesame", "--max-context", 100) as server:
        page.goto(server.url)
        for key, locator, text in (("wrong", "#problem", "does not know that key"), ("sesame", "#model", "100 tokens")):
            page.fill("#key", key)
            page.press("#key", "Enter")
            expect(page.locator(locator)).to_contain_text(text)
        ask(page, "")
        expect(page.locator("#problem")).to_contain_text("Add some documents")
        ask(page)
        expect(page.locator(".pane .error")).to_contain_text(["maximum context length is 100"] * 2)
        assert "sesame" not in page.content()
    ask(page)
    expect(page.locator(".pane .error")).to_have_text(["The server cannot be reached."] * 2)


def test_markup_in_a_document_and_an_answer_stays_text(page, real):
    markup = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
    panes = visit(page, real)
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": markup}}}
    rewrite(page, response_format=schema)
    ask(page, f"# {markup}\n🥖 {markup}\n\nOther text.", markup)
    expect(panes[1].locator(".cited").first).to_be_visible()
    panes[1].locator(".cited").first.hover()
    expect(panes[1].locator(".answer")).to_contain_text(markup)
    expect(panes[1].locator("li").first).to_contain_text(f"{markup} 🥖 {markup}")
    assert page.evaluate("[window.ran, document.querySelectorAll('body script, body img').length]") == [None, 0]


def test_files_are_added_as_people_save_them_or_named(page, tiny):
    visit(page, tiny)
    text = "Café 面包\r\n\r\nпекарня"
    files = {"a.txt": text.encode("utf-8-sig"), "b.txt": text.encode("utf-16"), "c.png": b"\x89PNG\0"}
    page.set_input_files("#files", [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()])
    expect(page.locator("#problem")).to_contain_text("c.png was not added")
    dropped = page.evaluate_handle(
        "() => { const d = new DataTransfer(); d.items.add(new File(['x'], 'd.md')); return d }"
    )
    page.dispatch_event("#documents", "drop", {"dataTransfer": dropped})
    body = text.replace("\r", "")
    expect(page.locator("#documents")).to_have_value(f"# a.txt\n\n{body}\n\n# b.txt\n\n{body}\n\n# d.md\n\nx")
