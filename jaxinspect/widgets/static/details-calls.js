/** The parts of a callback's description: its device, its rules and its sampled calls. */

import { counted, html, link } from "./dom.js";

/**
 * Whether all its calls were inlined, where they can be neither counted nor timed.
 * @param {import("./data.js").Callback} callback
 */
export function isUnseen(callback) {
  return callback.inlined && callback.calls === 0;
}

/** @param {import("./data.js").Callback} callback */
export function callsInBrief(callback) {
  if (isUnseen(callback)) return `Inlined on ${callback.device}`;
  return `${counted(callback.calls, "call")}, ${callback.time} on ${callback.device ?? "the host"}`;
}

/** @param {[string, import("./dom.js").Child][]} pairs Those without a value are left out. */
export function factList(pairs) {
  const rows = pairs.filter(([, value]) => value).map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
  return rows.length > 0 && html("dl.ji-facts", {}, rows);
}

/**
 * A function's name, which leads to its graph where it was traced along with the callback.
 * @param {import("./store.js").Store} store
 * @param {import("./data.js").Callback} callback
 * @param {string} name
 */
function tracedName(store, callback, name) {
  const traces = store.report.traces.filter((trace) => trace.name === name && trace.hasGraph && trace !== callback.trace);
  const trace = traces.find((x) => x.parent === callback.trace) ?? traces[0];
  return html("code", {}, trace ? link(name, () => store.selectTrace(trace, { tab: "Graph" })) : name);
}

/**
 * @param {import("./store.js").Store} store
 * @param {import("./data.js").Callback} callback
 */
export function deviceView(store, callback) {
  if (!callback.device) return null;
  const facts = factList([
    ["runs", [tracedName(store, callback, callback.name), ` on ${callback.device}`]],
    ["compiled", callback.compiled && `in ${callback.compiled}`],
    ["moved", callback.moved],
  ]);
  const inlined = "Its caller runs there too, so it became part of that program. Nothing moves, and its calls cannot be counted.";
  return [facts, callback.inlined && html("p.ji-quiet", {}, inlined)];
}

/**
 * @param {import("./store.js").Store} store
 * @param {import("./data.js").Callback} callback
 */
export function rulesView(store, callback) {
  return factList([
    ...Object.entries(callback.rules).map(([which, name]) => [which, tracedName(store, callback, name)]),
    ...Object.entries(callback.passes).map(([role, calls]) => [role, `${counted(calls, "call")} on ${callback.device}`]),
  ]);
}

/** @param {{call: number, arguments: string[][], results: string[][]} & Record<string, any>} sample */
export function sampleView(sample) {
  const facts = [sample.role, sample.time, sample.moved].filter(Boolean).join(" · ");
  const values = [...sample.arguments, ...sample.results.map(([path, text]) => [`→ ${path}`, text])];
  return html(
    "div.ji-sample",
    {},
    html("div", {}, html("b", {}, `Call ${sample.call.toLocaleString("en")} `), html("span.ji-quiet", {}, facts)),
    factList(values),
    sample.error && html("pre.ji-error", {}, sample.error),
  );
}
