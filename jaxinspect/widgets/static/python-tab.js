/** The Python tab: a program as a module, with its lines tied to the graph. */

import { button, fill, html } from "./dom.js";
import { covers, derivativeOf } from "./gradient.js";

/**
 * The smallest box for a line, in the open box if any instance is there.
 * @param {import("./store.js").Store} store
 * @param {number[]} nodes Those that the line computes.
 * @returns {?[import("./data.js").Box, string]} The box, and its side.
 */
function boxFor({ graph, opened }, nodes) {
  const primalOf = (node) => graph.primals[graph.backward.indexOf(node)] ?? node;
  const node = nodes.find((x) => covers(opened, primalOf(x))) ?? nodes[0];
  const box = graph.boxes.findLast((x) => covers(x, primalOf(node)));
  return box?.parent ? [box, primalOf(node) === node ? "forward" : "backward"] : null;
}

/**
 * @param {import("./store.js").Store} store
 * @returns {{element: HTMLElement, update: () => void}}
 */
export function pythonTab(store) {
  const element = html("div.ji-python");
  let [shown, rows, marked] = [undefined, [], null];

  const write = (python) => {
    const byLine = Map.groupBy(Object.keys(python.lines).map(Number), (node) => python.lines[node]);
    rows = python.runs.map((runs, index) => {
      const nodes = byLine.get(index + 1);
      const onclick = () => {
        const found = nodes && store.graph && boxFor(store, nodes);
        marked = found?.[0];
        if (found) store.reveal(...found, "Python");
      };
      const code = html("span", {}, runs.map(([style, text]) => html("span", { class: style }, text)));
      return html("div", { class: nodes && "linked", onclick }, html("span.ji-gutter", {}, `${index + 1} `), code);
    });
    const copy = button("Copy", "Copy the module", () => navigator.clipboard.writeText(python.text));
    fill(element, copy, html("div.ji-source", { tabindex: 0 }, rows));
  };

  const update = () => {
    const python = store.pythonOf(store.trace);
    if (python !== shown) {
      if (python.runs) write(python);
      else fill(element, html("p.ji-empty", {}, python.error ?? python.status));
      shown = python;
    }
    if (!python.runs) return;
    const { item, graph } = store;
    const isBox = item?.children && graph;
    const own = isBox ? Array.from({ length: item.size }, (_, index) => item.first + index) : [];
    const lines = new Set((isBox && store.side === "backward" ? derivativeOf(graph, item) : own).map((x) => python.lines[x]));
    rows.forEach((row, index) => row.classList.toggle("current", lines.has(index + 1)));
    const first = element.querySelector(".current");
    if (first && item !== marked) first.parentElement.scrollTop = first.offsetTop - 60;
  };
  return { element, update };
}
