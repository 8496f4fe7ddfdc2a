/** Describes a selected trace, cache entry or callback. */

import { detailsHeading, linkedSource, section, traceLink } from "./details-parts.js";
import { counted, html, link, prose } from "./dom.js";
import { tensorList } from "./tensor.js";

/** @param {import("./store.js").Store} store */
export function traceDetails(store) {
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
export function entryDetails(store) {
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
export function callbackDetails(store) {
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
