/** Describes a selected trace, cache entry or callback. */

import { callsInBrief, deviceView, rulesView, sampleView } from "./details-calls.js";
import { detailsHeading, linkedSource, section, traceLink } from "./details-parts.js";
import { counted, html, link, prose } from "./dom.js";
import { entryDiff } from "./entry-diff.js";
import { savedSection } from "./gradient.js";
import { tensorList } from "./tensor.js";

const REUSE = {
  anywhere: "It is concrete, so it is good anywhere.",
  trace: "It holds a tracer, so it is good only in the trace that made it, and dies with that trace.",
  never: "Nothing was kept, so the work is done again each time.",
};

/** @param {import("./store.js").Store} store */
export function traceDetails(store) {
  const { trace } = store;
  const facts = trace.time === "warm" ? "Traced before the recording began" : `Traced in ${trace.time}`;
  const entries = store.report.entries.filter((entry) => entry.trace === trace);
  const entryLink = (entry) => {
    const show = () => store.selectTrace(trace, { entry, focus: "entry", tab: "Caches" });
    return html("p", {}, link(entry.reuse || entry.cache === "callback" ? `${entry.cache} ${entry.name}` : `${entry.cache} cache`, show), ` ${counted(entry.hits, "hit")} · ${entry.time}`);
  };
  return [
    detailsHeading(trace.name, trace.kind, [facts, trace.thread !== "MainThread" && trace.thread && `, on ${trace.thread}`]),
    trace.error && section("Error", [linkedSource(store, trace.errorAt), html("pre.ji-error", {}, trace.error)]),
    trace.hasGraph && store.tab !== "Graph" && html("p", {}, link("Show its graph", () => store.set({ tab: "Graph" }))),
    traceLink(store, trace.parent, "Inside"),
    store.graph && savedSection(store, store.graph.root),
    section("Called at", linkedSource(store, trace.at)),
    section("Cache entries", entries.slice(0, 8).map(entryLink)),
    section("Arguments", tensorList(trace.arguments)),
  ];
}

/** @param {import("./store.js").Store} store */
export function entryDetails(store) {
  const { entry } = store;
  const previous = entry.previous && html("p", {}, link("See the earlier entry", () => store.selectEntry(entry.previous)));
  const statics = entry.static.map(([path, text]) => html("p", {}, html("code", {}, `${path} = ${text}`)));
  return [
    detailsHeading(entry.name, entry.cache, `${counted(entry.hits, "hit")} · ${entry.time === "warm" ? "made before the recording began" : entry.time}`),
    section("Why it missed", [html("p", {}, prose(entry.reason)), previous]),
    entryDiff(store, entry),
    entry.reuse && section("Reuse", html("p", {}, REUSE[entry.reuse])),
    traceLink(store, entry.trace, entry.reuse ? `Made in trace ${entry.trace?.id},` : "Belongs to"),
    section("Called at", linkedSource(store, entry.at)),
    section("Key", [statics, tensorList(entry.arguments)]),
    entry.value && section("Value", html("code", {}, entry.value)),
  ];
}

/** @param {import("./store.js").Store} store */
export function callbackDetails(store) {
  const { callback } = store;
  const facts = [callsInBrief(callback), callback.bindings > 1 && `traced ${counted(callback.bindings, "time")}`].filter(Boolean);
  const [failed, returned] = [true, false].map((hasError) => callback.samples.filter((x) => Boolean(x.error) === hasError));
  return [
    detailsHeading(callback.name, callback.kind, facts.join(" · ")),
    store.item && html("p", {}, link("Show it in the graph", () => store.reveal(store.item))),
    traceLink(store, callback.trace, "In"),
    section(`Raised in ${counted(callback.errors, "call")}`, failed.map(sampleView)),
    section("Device", deviceView(store, callback)),
    section("Gradient", rulesView(store, callback)),
    section("Sampled calls", returned.map(sampleView)),
    section("Called at", linkedSource(store, callback.at)),
    section("Arguments", tensorList(callback.arguments)),
    section("Results", tensorList(callback.results)),
  ];
}
