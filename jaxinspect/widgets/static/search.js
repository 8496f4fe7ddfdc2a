/** Finds boxes by name, layer, primitive, input path or source line. */

import { lineage } from "./data.js";
import { fill, html } from "./dom.js";
import { isNotebookKey } from "./focus.js";

const MOST_RESULTS = 40;

/**
 * @param {import("./data.js").Graph} graph
 * @param {string} query
 * @returns {import("./data.js").Box[]} The best first: by name, then by what a leaf reads or where it stands.
 */
function matches(graph, query) {
  const has = (text) => text?.toLowerCase().includes(query);
  const lineOf = (place) => place?.lines[place.line]?.map((run) => run[1]).join("");
  const inputsOf = (box) => box.inputs.slice(1).map((index) => graph.values[index][0]);
  const namesOf = (box) => [box.label, numberedName(box), box.op, box.caption].filter(Boolean).map((x) => x.toLowerCase());
  const words = query.split(/\s+(?!#)/);
  const isInside = (box, word) => lineage(box.parent).some((x) => namesOf(x).some((name) => name.includes(word)));
  const ranks = [
    (box) => namesOf(box).slice(0, 2).includes(query) || box.path?.toLowerCase().endsWith(query),
    (box) => namesOf(box).some(has) || (/[.[]/.test(query) && has(box.path)),
    (box) => words.length > 1 && namesOf(box).some((name) => name.includes(words.at(-1))) && words.slice(0, -1).every((word) => isInside(box, word)),
    (box) => box.op && inputsOf(box).some(has),
    (box) => box.op && (has(box.at?.label) || has(lineOf(box.at))),
  ];
  const found = ranks.map(() => []);
  for (const box of graph.boxes) if (box.parent) found[ranks.findIndex((test) => test(box))]?.push(box);
  return found.flat();
}

/**
 * @param {import("./store.js").Store} store
 * @param {() => void} onChosen
 * @returns {HTMLElement}
 */
export function searchBox(store, onChosen) {
  const results = html("div.ji-results", { role: "listbox", tabindex: -1, hidden: true });
  const input = html("input", { type: "search", placeholder: "Search", "aria-label": "Search the graph" });
  let [found, cursor] = [[], 0];

  const choose = (box) => {
    store.reveal(box);
    onChosen();
  };
  const option = (box, index) => {
    const attributes = { role: "option", "aria-selected": String(index === cursor), onclick: () => choose(box) };
    const where = html("span.ji-quiet", {}, [whereabouts(box), box.at?.label].filter(Boolean).join(" · "));
    return html("div", attributes, html("b", {}, instanceLabel(box)), where);
  };
  const list = () => {
    const more = found.length - MOST_RESULTS;
    const footer = found.length ? more > 0 && `and ${more.toLocaleString("en")} more` : "Nothing matches.";
    fill(results, found.slice(0, MOST_RESULTS).map(option), footer && html("p.ji-quiet", {}, footer));
    results.hidden = !input.value.trim();
    results.children[cursor]?.scrollIntoView({ block: "nearest" });
  };

  const search = () => {
    const query = input.value.trim().toLowerCase();
    [found, cursor] = [query && store.graph ? matches(store.graph, query) : [], 0];
    list();
  };
  input.addEventListener("input", search);
  input.addEventListener("focus", search); // The graph may be another by now.
  input.addEventListener("keydown", (event) => {
    if (isNotebookKey(event)) return;
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Enter" && found.length) choose(found[cursor]);
    if (!step) return;
    event.preventDefault();
    cursor = Math.max(0, Math.min(cursor + step, found.length - 1, MOST_RESULTS - 1));
    list();
  });
  input.addEventListener("blur", () => (results.hidden = true));
  results.addEventListener("mousedown", (event) => event.preventDefault()); // Keeps the focus, and the list.
  return html("div.ji-search", {}, input, results);
}

/** @param {import("./data.js").Box} box Its label, with its number if the instances of its repeat are named alike. */
export function instanceLabel(box) {
  const siblings = box.parent?.kind === "repeat" ? box.parent.children : [box];
  return siblings.some((x) => x !== box && x.label === box.label) ? `${box.label} #${siblings.indexOf(box)}` : box.label;
}

/** @param {import("./data.js").Box} box Such as `Block #7`, for `blocks[7]`, `Block_7` or the eighth of a repeat. */
function numberedName(box) {
  const own = box.kind === "module" && box.path && /(\d+)\]?$/.exec(box.label);
  return own ? `${box.caption} #${own[1]}` : instanceLabel(box);
}

/** @param {import("./data.js").Box} box The layer that holds it and the calls from there, with each numbered instance among them. */
function whereabouts(box) {
  const around = lineage(box.parent).filter((x) => x.kind !== "repeat");
  const layer = around.findLastIndex((x) => x.path);
  const isKept = (x, index) => index === layer || instanceLabel(x) !== x.label || (index > layer && index >= around.length - 3);
  return around.filter(isKept).map((x) => (x === around[layer] && instanceLabel(x) === x.label ? x.path : instanceLabel(x))).join(" › ");
}
