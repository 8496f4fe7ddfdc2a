/** The Traces tab: the tree of traces, on a timeline. */

import { html } from "./dom.js";
import { tableTab } from "./table.js";

/**
 * @param {import("./data.js").Trace[]} traces
 * @param {import("./data.js").Entry[]} entries
 */
function timeline(traces, entries) {
  const shown = new Set(traces);
  const compiles = Map.groupBy(
    entries.filter((entry) => entry.cache === "compile" && entry.seconds && shown.has(entry.trace)),
    (entry) => entry.trace,
  );
  const spans = [...traces, ...[...compiles.values()].flat()];
  const start = spans.reduce((least, span) => Math.min(least, span.start), Infinity);
  const length = spans.reduce((most, span) => Math.max(most, span.start + span.seconds), 0) - start || 1;
  const bar = (span, role) => {
    const style = { left: `${(100 * (span.start - start)) / length}%`, width: `${(100 * span.seconds) / length}%` };
    return html(`span.ji-bar.${role}`, { style, title: `${role}: ${span.time}` });
  };
  const legend = [html("span.ji-bar.trace"), "trace", html("span.ji-bar.compile"), "compile"];
  const end = length < 1 ? `${Math.round(length * 1000)} ms` : `${length.toFixed(1)} s`;
  return {
    heading: html("div.ji-axis", {}, html("span", {}, legend), html("span", {}, end)),
    style: "timeline",
    cell: (trace) => html("div.ji-track", {}, bar(trace, "trace"), compiles.get(trace)?.map((x) => bar(x, "compile"))),
  };
}

/** @param {import("./data.js").Trace} trace */
function scopeCell(trace) {
  const attributes = { style: { paddingLeft: `${trace.depth * 14}px` }, title: `${trace.name}(${trace.signature})` };
  const failure = trace.error && html("span.ji-badge.error", {}, "✕ raised");
  return html("div", attributes, html("span.ji-badge", {}, trace.kind), html("b", {}, trace.name), failure);
}

/** @param {import("./store.js").Store} store */
export function tracesTab(store) {
  return tableTab(store, {
    rows: store.report.traces,
    columns: (traces) => [
      { heading: "#", style: "place", cell: (trace) => trace.id >= 0 && `${trace.id}` },
      { heading: "Function", style: "name", cell: scopeCell },
      { heading: "Called at", style: "place", cell: (trace) => trace.at?.label },
      { heading: "Time", style: "number", cell: (trace) => trace.time },
      timeline(traces, store.report.entries),
    ],
    select: (trace) => store.selectTrace(trace),
    isSelected: (trace) => trace === store.trace,
    isRelated: (trace) => Boolean(store.trace) && trace.parent === store.trace,
    whenEmpty: "Each function of yours that JAX traces, under jit, grad, vmap, scan and the like, appears here.",
  });
}
