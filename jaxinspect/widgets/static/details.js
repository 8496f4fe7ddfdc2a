/** The pane that describes whatever is selected. */

import { lineage } from "./data.js";
import { counted, fill, html, link, prose } from "./dom.js";
import { instanceLabel } from "./search.js";
import { sourceView } from "./source.js";
import { tensorList } from "./tensor.js";

const MOST_EQUATIONS = 40;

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
function detailsHeading(name, kind, facts) {
  return html("header", {}, html("h3", {}, html("span.ji-badge", {}, kind), name), html("div.ji-quiet", {}, facts));
}

/**
 * @param {import("./store.js").Store} store
 * @param {?import("./data.js").Trace} trace
 * @param {string} words
 */
function traceLink(store, trace, words) {
  const show = () => store.selectTrace(trace, { tab: "Traces", showsInternal: store.showsInternal || trace.id < 0 });
  return trace && html("p", {}, `${words} `, link(`${trace.kind} ${trace.name}`, show));
}

/**
 * Source whose lines select their operations: in the open box if it has any, else anywhere.
 * @param {import("./store.js").Store} store
 * @param {?import("./data.js").Place} place
 */
function linkedSource(store, place) {
  return sourceView(place, (label) => {
    const boxes = store.graph?.boxes.filter((box) => box.parent && box.at?.label === label) ?? [];
    const box = boxes.find((box) => lineage(box.parent).includes(store.opened)) ?? boxes[0];
    return box && (() => store.reveal(box));
  });
}

/** @param {import("./store.js").Store} store */
function traceDetails(store) {
  const { trace } = store;
  const facts = trace.time === "warm" ? "Traced before the recording began" : `Traced in ${trace.time}`;
  const entries = store.report.entries.filter((entry) => entry.trace === trace);
  const entryLink = (entry) => {
    const show = () => store.selectTrace(trace, { entry, focus: "entry", tab: "Caches" });
    return html("p", {}, link(`${entry.cache} cache`, show), ` ${counted(entry.hits, "hit")} · ${entry.time}`);
  };
  return [
    detailsHeading(trace.name, trace.kind, [facts, trace.thread !== "MainThread" && trace.thread && `, on ${trace.thread}`]),
    trace.error && section("Error", [linkedSource(store, trace.errorAt), html("pre.ji-error", {}, trace.error)]),
    trace.hasGraph && store.tab !== "Graph" && html("p", {}, link("Show its graph", () => store.set({ tab: "Graph" }))),
    traceLink(store, trace.parent, "Inside"),
    section("Called at", linkedSource(store, trace.at)),
    section("Cache entries", entries.slice(0, 8).map(entryLink)),
    section("Arguments", tensorList(trace.arguments)),
  ];
}

/** @param {import("./store.js").Store} store */
function entryDetails(store) {
  const { entry } = store;
  const previous = entry.previous && html("p", {}, link("See the earlier entry", () => store.selectEntry(entry.previous)));
  const statics = entry.static.map(([path, text]) => html("p", {}, html("code", {}, `${path} = ${text}`)));
  return [
    detailsHeading(entry.name, entry.cache, `${counted(entry.hits, "hit")} · ${entry.time}`),
    section("Why it missed", [html("p", {}, prose(entry.reason)), previous]),
    traceLink(store, entry.trace, "Belongs to"),
    section("Called at", linkedSource(store, entry.at)),
    section("Key", [statics, tensorList(entry.arguments)]),
  ];
}

/** @param {import("./store.js").Store} store */
function callbackDetails(store) {
  const { callback } = store;
  const facts = [counted(callback.bindings, "binding"), counted(callback.calls, "call"), `${callback.time} on the host`];
  return [
    detailsHeading(callback.name, callback.kind, facts.join(" · ")),
    store.item && html("p", {}, link("Show it in the graph", () => store.reveal(store.item))),
    traceLink(store, callback.trace, "Bound in"),
    section("Bound at", linkedSource(store, callback.at)),
    section("Arguments", tensorList(callback.arguments)),
    section("Results", tensorList(callback.results)),
  ];
}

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
function itemDetails(store) {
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

/**
 * @param {import("./store.js").Store} store
 * @returns {HTMLElement}
 */
export function detailsPane(store) {
  const element = html("aside.ji-details", { "aria-label": "Selection", tabindex: 0 });
  const views = { trace: traceDetails, entry: entryDetails, callback: callbackDetails, item: itemDetails };
  let described;
  store.subscribe(() => {
    const subject = store[store.focus];
    const hadFocus = element.contains(document.activeElement);
    fill(element, subject ? views[store.focus](store) : html("p.ji-empty", {}, "Select a row to see its source and types."));
    if (subject !== described) element.scrollTop = 0;
    if (hadFocus) element.focus({ preventScroll: true });
    described = subject;
  });
  return element;
}
