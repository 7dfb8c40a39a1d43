// One side of the comparison: a mode with its knobs, and its answer.

import { chunks } from "./api.js";
import { Evidence } from "./evidence.js";
import { curl, python } from "./snippets.js";

const MODES = {
  off: { beta: 1, about: "The plain model, as any other server runs it." },
  paper: { beta: 0.7, about: "DSAS as published: attention is scaled by each paragraph's gate." },
  focus: { beta: 0, about: "Finds the evidence in a model's attention, then reads only that." },
};

export class Pane {
  constructor(onChange) {
    this.root = document.querySelector("#pane").content.firstElementChild.cloneNode(true);
    this.knobs = [...this.root.querySelectorAll("input")];
    this.mode = this.part("mode");
    // Each side has a cache of its own, so that neither's time gains from the other's work.
    this.salt = crypto.getRandomValues(new Uint32Array(4)).join();
    this.mode.addEventListener("input", () => this.resetKnobs());
    this.root.addEventListener("input", () => {
      this.showKnobs();
      onChange();
    });
    this.offer(["off"], "off");
  }

  part(name) {
    return this.root.querySelector(`.${name}`);
  }

  offer(modes, chosen) {
    this.mode.replaceChildren(...modes.map((mode) => new Option(mode)));
    this.mode.value = chosen;
    this.resetKnobs();
    this.showKnobs();
  }

  resetKnobs() {
    const { beta, about } = MODES[this.mode.value];
    for (const knob of this.knobs) {
      knob.value = { alpha: 1, beta, top_k: 10 }[knob.name];
      knob.disabled = this.mode.value === "off";
    }
    this.part("about").textContent = about;
  }

  showKnobs() {
    for (const knob of this.knobs) knob.parentNode.querySelector("output").value = knob.value;
  }

  request({ question, documents }) {
    const knobs = this.knobs.filter((knob) => !knob.disabled).map((knob) => [knob.name, knob.valueAsNumber]);
    const dsas = { mode: this.mode.value, ...Object.fromEntries(knobs), explain: true, citations: true };
    const messages = [{ role: "user", content: question }];
    return { model: "default", messages, temperature: 0, max_tokens: 400, documents, dsas };
  }

  showCode(input) {
    this.part("curl").textContent = curl(this.request(input));
    this.part("python").textContent = python(this.request(input));
  }

  // Starts once it is its `turn`, and calls `onStarted` at its first token.
  async ask(input, signal, turn, onStarted) {
    const [answer, status, request] = [this.part("answer"), this.part("status"), this.request(input)];
    answer.textContent = this.part("error").textContent = "";
    this.part("evidence").hidden = true;
    status.textContent = "Waiting for the other side's first token…";
    await turn;
    status.textContent = "Reading the documents…";
    const sent = performance.now();
    let evidence;
    try {
      for await (const { dsas, choices, usage } of chunks({ ...request, cache_salt: this.salt }, signal)) {
        if (dsas) {
          status.textContent = `First token in ${((performance.now() - sent) / 1000).toFixed(2)} s`;
          evidence = new Evidence(this.part("evidence"), input.documents, dsas);
          onStarted();
        }
        const { content, citations } = choices[0]?.delta ?? {};
        if (content) answer.append(content);
        if (citations) answer.replaceChildren(...evidence.cite(answer.textContent, citations));
        if (choices[0]?.finish_reason === "length") status.append(" · cut off at the token limit");
        if (usage) status.append(` · ${usage.prompt_tokens} prompt tokens, ${usage.prompt_tokens_details.cached_tokens} cached`);
      }
    } catch (error) {
      status.textContent = signal.aborted ? "Stopped." : "";
      if (!signal.aborted) this.part("error").textContent = error.message;
    } finally {
      onStarted();
    }
  }
}
