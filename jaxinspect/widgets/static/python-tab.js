/** The Python tab: a program as a module, with its lines tied to the graph. */

import { button, fill, html, prose, showIn } from "./dom.js";
import { rowAfterKey } from "./focus.js";
import { boxOfNode, covers, nodesOf } from "./nodes.js";

/**
 * The smallest box for a line, in the open box if any instance is there.
 * @param {import("./store.js").Store} store
 * @param {number[]} nodes Those that the line computes.
 * @returns {?[import("./data.js").Box, string]} The box, and its side.
 */
function boxFor({ graph, opened }, nodes) {
  return boxOfNode(graph, nodes.find((x) => covers(opened, graph.primalOf.get(x) ?? x)) ?? nodes[0]);
}

/**
 * @param {{text: string, needs: string}} python
 * @param {HTMLElement} code Where that text is shown.
 */
function copyBar({ text, needs }, code) {
  const note = html("span.ji-quiet", { role: "status" }, prose(needs));
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(text);
      fill(note, "Copied. ", prose(needs));
    } catch {
      getSelection().selectAllChildren(code); // A page on plain HTTP has no clipboard.
      fill(note, "The browser refused. It is selected, so copy it with the keys.");
    }
  };
  return html("div.ji-toolbar", {}, button("Copy", "Copy the module", copy), note);
}

/**
 * @param {import("./store.js").Store} store
 * @returns {{element: HTMLElement, update: () => void}}
 */
export function pythonTab(store) {
  const element = html("div.ji-python");
  let [shown, rows, cursor, marked] = [undefined, [], null, null];

  const onkeydown = (event) => {
    const linked = rows.filter((row) => row.matches(".linked"));
    rowAfterKey(event, linked, cursor)?.click();
  };
  const write = (python) => {
    const byLine = Map.groupBy(Object.keys(python.lines).map(Number), (node) => python.lines[node]);
    rows = python.runs.map((runs, index) => {
      const nodes = byLine.get(index + 1);
      const onclick = () => {
        const found = nodes && store.graph && boxFor(store, nodes);
        [cursor, marked] = [rows[index], found?.[0]];
        if (found) store.reveal(...found, "Python");
      };
      const code = html("span", {}, runs.map(([style, text]) => html("span", { class: style }, text)));
      return html("div", { class: nodes && "linked", onclick }, html("span.ji-gutter", {}, `${index + 1} `), code);
    });
    const code = html("div.ji-source", { tabindex: 0, "aria-label": "Python. Up and down select a line.", onkeydown }, rows);
    fill(element, copyBar(python, code), code);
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
    const lines = new Set((item?.children && graph ? nodesOf(graph, item, store.side) : []).map((x) => python.lines[x]));
    rows.forEach((row, index) => row.classList.toggle("current", lines.has(index + 1)));
    if (item !== marked || !cursor?.isConnected) cursor = element.querySelector(".current");
    if (cursor) showIn(cursor.parentElement, cursor);
  };
  return { element, update };
}
