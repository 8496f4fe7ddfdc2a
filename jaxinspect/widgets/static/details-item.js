/** Describes a selected box or port. */

import { callsInBrief } from "./details-calls.js";
import { MOST_EQUATIONS, detailsHeading, jaxprView, linkedSource, section } from "./details-parts.js";
import { counted, html, link } from "./dom.js";
import { backwardSection, savedSection } from "./gradient.js";
import { instanceLabel } from "./search.js";
import { tensorList } from "./tensor.js";

/**
 * @param {import("./store.js").Store} store
 * @param {?HTMLElement} value
 */
export function itemDetails(store, value) {
  const { item, graph, callback } = store;
  if (item.values) return [detailsHeading(item.label, store.side === "backward" ? "gradient" : item.kind, item.caption), value, tensorList(graph.tensors(item.values))];
  const size = counted(item.size, store.side === "backward" ? "forward equation" : "equation");
  const facts = /^[\d,]+ ops?$|^$/.test(item.caption) ? [size] : [item.caption, size];
  const nodes = Array.from({ length: Math.min(item.size, MOST_EQUATIONS) }, (_, index) => item.first + index);
  const backward = backwardSection(store, item);
  const canOpen = (item.children.length > 0 || item.twin) && item !== store.opened;
  return [
    detailsHeading((store.side === "backward" ? "∂ " : "") + instanceLabel(item), item.op ?? item.kind, [facts.join(" · "), canOpen && [" · ", link("open", () => store.open(item))]]),
    item.path && html("p", {}, html("code.ji-path", {}, item.path)),
    callback && html("p", {}, link(callsInBrief(callback), () => store.set({ tab: "Callbacks", focus: "callback" }))),
    section("Source", linkedSource(store, item.at)),
    value,
    store.side === "backward" && backward,
    savedSection(store, item),
    section("Outputs", tensorList(graph.tensors(item.outputs))),
    section("Inputs", tensorList(graph.tensors(item.inputs))),
    section("Jaxpr", jaxprView(graph, nodes, item.size)),
    store.side !== "backward" && backward,
  ];
}

/** @param {import("./store.js").Store} store Describes a stage of a program, which is no recorded trace. */
export function stageDetails(store) {
  const { trace, graph } = store;
  const kind = trace.kind === "inspect" ? "program" : trace.kind;
  return [
    detailsHeading(graph?.name ?? trace.name, kind, graph && counted(graph.equations.length, "equation")),
    graph && savedSection(store, graph.root),
    section("Arguments", tensorList(trace.arguments)),
  ];
}
