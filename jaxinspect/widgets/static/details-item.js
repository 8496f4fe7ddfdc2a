/** Describes a selected box or port. */

import { detailsHeading, linkedSource, section } from "./details-parts.js";
import { counted, html, link } from "./dom.js";
import { instanceLabel } from "./search.js";
import { tensorList } from "./tensor.js";

const MOST_EQUATIONS = 40;

/**
 * @param {import("./data.js").Graph} graph
 * @param {number[]} nodes
 * @param {number} [count] Of all the nodes, where only the first are given.
 */
export function jaxprView(graph, nodes, count = nodes.length) {
  const lines = nodes.slice(0, MOST_EQUATIONS).map((node) => html("div", {}, graph.equations[node]));
  const more = count > lines.length && html("div.ji-quiet", {}, `… ${counted(count - lines.length, "more equation")}`);
  return count > 0 && html("div.ji-jaxpr", {}, lines, more);
}

/** @param {import("./store.js").Store} store */
export function itemDetails(store) {
  const { item, graph, callback } = store;
  if (item.values) return [detailsHeading(item.label, item.kind, item.caption), tensorList(graph.tensors(item.values))];
  const facts = [item.caption.endsWith("ops") || item.caption, counted(item.size, "equation")].filter((x) => x.length);
  const nodes = Array.from({ length: Math.min(item.size, MOST_EQUATIONS) }, (_, index) => item.first + index);
  const canOpen = item.children.length > 0 && item !== store.opened;
  return [
    detailsHeading(instanceLabel(item), item.op ?? item.kind, [facts.join(" · "), canOpen && [" · ", link("open", () => store.open(item))]]),
    callback && html("p", {}, link(`${counted(callback.calls, "call")}, ${callback.time} on the host`, () => store.set({ tab: "Callbacks", focus: "callback" }))),
    section("Source", linkedSource(store, item.at)),
    section("Outputs", tensorList(graph.tensors(item.outputs))),
    section("Inputs", tensorList(graph.tensors(item.inputs))),
    section("Jaxpr", jaxprView(graph, nodes, item.size)),
  ];
}
