// The form: documents, the question and the key.

import { model, session } from "./api.js";
import { Pane } from "./pane.js";

const EXAMPLE_QUESTION = "In which city is the pump of the ferry Skarven built?";
const MAX_FILE_BYTES = 4 << 20;

const byId = (id) => document.getElementById(id);
const complain = (message) => (byId("problem").textContent = message);
const panes = [new Pane(refresh), new Pane(refresh)];
let running;

// Blocks between blank lines. A heading titles the blocks up to the next one.
function parseDocuments(text) {
  let title;
  return text.split(/\n\s*\n/).flatMap((block) => {
    const [, heading, rest] = block.trim().match(/^(?:#+ +(.*)\n?)?([^]*)/);
    title = heading ?? title;
    return rest.trim() ? [{ title, text: rest.trim() }] : [];
  });
}

function input() {
  return { question: byId("question").value.trim(), documents: parseDocuments(byId("documents").value) };
}

function refresh() {
  const now = input();
  byId("count").textContent = now.documents.length ? `(${now.documents.length})` : "";
  for (const pane of panes) pane.showCode(now);
}

async function connect() {
  try {
    const { id, max_model_len: context, modes } = await model();
    byId("model").textContent = context ? `${id}, ${context.toLocaleString("en")} tokens` : id;
    panes[0].offer(modes, "off");
    panes[1].offer(modes, modes.at(-1));
    if (!byId("key-form").hidden) byId("documents").focus();
    byId("key-form").hidden = true;
    complain("");
    refresh();
  } catch (error) {
    if (error.status === 401) {
      byId("key-form").hidden = false;
      byId("key").focus();
      complain(session.key && "The server does not know that key.");
    } else {
      byId("model").textContent = error.message;
      setTimeout(connect, 2000);
    }
  }
}

async function ask() {
  const now = input();
  if (!now.documents.length) return complain("Add some documents first, or load the example.");
  if (!now.question) return complain("Type a question.");
  complain("");
  running?.abort();
  await running?.ended;
  const controller = (running = new AbortController());
  byId("stop").disabled = false;
  // Two prefills at once would share the processor and spoil both times.
  const { promise: turn, resolve } = Promise.withResolvers();
  const sides = [panes[1].ask(now, controller.signal, null, resolve), panes[0].ask(now, controller.signal, turn, () => {})];
  await (controller.ended = Promise.all(sides));
  if (document.activeElement === byId("stop")) byId("ask").focus();
  byId("stop").disabled = true;
}

// The reader knows UTF-8, and UTF-16 by its byte order mark.
function readText(file) {
  return new Promise((resolve) => {
    const reader = Object.assign(new FileReader(), { onloadend: () => resolve(reader.result) });
    reader.readAsText(file);
  });
}

async function addFiles(files) {
  const problems = [];
  for (const file of files) {
    const text = file.size > MAX_FILE_BYTES ? null : await readText(file);
    if (!text?.trim() || /[\0\ufffd]|^%PDF-/.test(text)) {
      problems.push(`${file.name} was not added: it must be UTF-8 or UTF-16 text of at most 4 MiB, and not empty.`);
    } else {
      byId("documents").value = `${byId("documents").value.trim()}\n\n# ${file.name}\n\n${text}`.trim();
    }
  }
  complain(problems.join(" "));
  refresh();
}

byId("panes").append(...panes.map(({ root }) => root));
byId("ask-form").addEventListener("input", refresh);
byId("ask-form").addEventListener("submit", (event) => {
  event.preventDefault();
  ask();
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  session.key = byId("key").value.trim();
  connect();
});
byId("stop").addEventListener("click", () => running.abort());
byId("add").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", async ({ target }) => {
  await addFiles([...target.files]);
  target.value = "";
});
byId("example").addEventListener("click", async () => {
  const response = await fetch("playground/example.md").catch(() => null);
  if (!response?.ok) return complain("The server cannot be reached.");
  byId("documents").value = await response.text();
  byId("question").value = EXAMPLE_QUESTION;
  byId("question").focus();
  refresh();
});
for (const type of ["dragover", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (type === "drop") addFiles([...event.dataTransfer.files]);
  });
}
refresh();
connect();
