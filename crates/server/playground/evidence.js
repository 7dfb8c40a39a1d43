// Draws a response's paragraphs, gates and citations. Text only ever enters the page as text nodes.

const REASONS = {
  mode_off: "scored only; the model read everything",
  single_paragraph: "there is only one paragraph",
  two_paragraphs: "the best two paragraphs are always kept",
  beta_one: "β = 1 is no steering",
  broad_request: "all kept: the request may need every paragraph",
  no_clear_evidence: "all kept: no paragraph clearly answers it",
  spread_evidence: "all kept: most paragraphs matter",
};

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function shaded(made, shade) {
  made.style.setProperty("--shade", shade);
  return made;
}

export class Evidence {
  constructor(root, documents, report) {
    // The server counts code points, and strings count UTF-16 units.
    const letters = documents.map(({ text }) => Array.from(text));
    const most = Math.max(1e-9, ...report.paragraphs.map(({ score }) => score));
    this.list = root.querySelector(".paragraphs");
    this.rows = report.paragraphs.map((paragraph, index) => {
      const { document: source, start, end, score, set_aside: setAside } = paragraph;
      const slice = (from, to) => letters[source].slice(from, to).join("");
      const body = element("span", {}, slice(start, end));
      const heading = element("b", {}, `${index + 1}. ${documents[source].title ?? ""} `);
      const text = element("span", {}, heading, body, setAside ? element("em", {}, "set aside") : "");
      const item = element("li", { className: setAside ? "set-aside" : "" }, element("b", {}, score.toFixed(2)), text);
      return { ...paragraph, slice, body, item: shaded(item, score / most) };
    });
    this.list.replaceChildren(...this.rows.map(({ item }) => item));

    const setAside = this.rows.filter((row) => row.set_aside).length;
    const done = setAside ? `${setAside} of ${this.rows.length} paragraphs set aside` : "steered by the gates below";
    root.querySelector(".verdict").textContent = report.applied ? done : (REASONS[report.reason] ?? report.reason);
    root.querySelector(".gates").hidden = report.layers.length === 0;
    root.querySelector(".heatmap").replaceChildren(...heatmap(report));
    root.hidden = false;
  }

  // The answer's nodes, in which pointing at a sentence lights its sources.
  cite(answer, citations) {
    const letters = Array.from(answer);
    const nodes = citations.flatMap(({ start, text, sources }, index) => {
      const [light, dim] = [() => this.light(sources), () => this.light([])];
      const handlers = { onmouseenter: light, onfocus: light, onmouseleave: dim, onblur: dim };
      const between = letters.slice(citations[index - 1]?.end ?? 0, start).join("");
      return [between, element("span", { className: "cited", tabIndex: 0, ...handlers }, text)];
    });
    return [...nodes, letters.slice(citations.at(-1)?.end ?? 0).join("")];
  }

  light(sources) {
    const holds = (row, source) => source.document === row.document && row.start <= source.start && source.start < row.end;
    for (const row of this.rows) {
      const lit = sources.filter((source) => holds(row, source)).sort((a, b) => a.start - b.start);
      const nodes = lit.flatMap(({ start, end }, index) => [
        row.slice(lit[index - 1]?.end ?? row.start, start),
        element("mark", {}, row.slice(start, end)),
      ]);
      row.body.replaceChildren(...nodes, row.slice(lit.at(-1)?.end ?? row.start, row.end));
    }
    const strongest = sources.length && this.rows.find((row) => holds(row, sources[0]));
    if (strongest) this.list.scrollTop = strongest.item.offsetTop - this.list.clientHeight / 3;
  }
}

function heatmap({ layers, paragraphs, beta }) {
  const numbers = paragraphs.map((_, index) => element("th", { scope: "col" }, `${index + 1}`));
  const rows = layers.map(({ layer, gates }) => {
    const cells = gates.map((gate, index) => {
      const title = `Layer ${layer}, paragraph ${index + 1}: gate ${gate.toFixed(2)}`;
      return shaded(element("td", { title }), beta < 1 ? (gate - beta) / (1 - beta) : 1);
    });
    return element("tr", {}, element("th", { scope: "row" }, `layer ${layer}`), ...cells);
  });
  return [element("tr", {}, element("th", {}), ...numbers), ...rows];
}
