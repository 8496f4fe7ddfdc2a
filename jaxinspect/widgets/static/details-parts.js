/** The pieces that descriptions of a selection are made of. */

import { lineage } from "./data.js";
import { counted, fill, html, link } from "./dom.js";
import { sourceView } from "./source.js";

export const MOST_EQUATIONS = 40;

/**
 * @param {string} title
 * @param {import("./dom.js").Child} content
 */
export function section(title, content) {
  const body = fill(html("div"), content);
  return body.hasChildNodes() && html("section", {}, html("h4", {}, title), body);
}

/**
 * @param {string} name
 * @param {string} kind
 * @param {import("./dom.js").Child} facts
 */
export function detailsHeading(name, kind, facts) {
  return html("header", {}, html("h3", {}, html("span.ji-badge", {}, kind), name), html("div.ji-quiet", {}, facts));
}

/**
 * @param {import("./store.js").Store} store
 * @param {?import("./data.js").Trace} trace
 * @param {string} words
 */
export function traceLink(store, trace, words) {
  const show = () => store.selectTrace(trace, { tab: "Traces", showsInternal: store.showsInternal || trace.id < 0 });
  return trace && html("p", {}, `${words} `, link(`${trace.kind} ${trace.name}`, show));
}

/**
 * Source whose lines select their operations: in the open box if it has any, else anywhere.
 * @param {import("./store.js").Store} store
 * @param {?import("./data.js").Place} place
 */
export function linkedSource(store, place) {
  return sourceView(place, (label) => {
    const boxes = store.graph?.boxes.filter((box) => box.parent && box.at?.label === label) ?? [];
    const box = boxes.find((box) => lineage(box.parent).includes(store.opened)) ?? boxes[0];
    return box && (() => store.reveal(box));
  });
}

/**
 * @param {import("./data.js").Graph} graph
 * @param {number[]} nodes
 * @param {number} [count] Of all the nodes, where only the first are given.
 * @param {(node: number) => string | false} [noteOf]
 */
export function jaxprView(graph, nodes, count = nodes.length, noteOf = () => false) {
  const line = (node) => html("div", {}, graph.equationText(node), noteOf(node) && html("span.ji-note", {}, `  ${noteOf(node)}`));
  const lines = nodes.slice(0, MOST_EQUATIONS).map(line);
  const more = count > lines.length && html("div.ji-quiet", {}, `… ${counted(count - lines.length, "more equation")}`);
  return count > 0 && html("div.ji-jaxpr", {}, lines, more);
}
