/** The Caches tab: each entry, its hits, and why it had to be made. */

import { html, prose } from "./dom.js";
import { tableTab } from "./table.js";

/** @param {import("./data.js").Entry} entry */
function reasonCell(entry) {
  const scope = entry.scope && html(`span.ji-badge.reuse-${entry.reuse}`, {}, entry.scope);
  return [scope, entry.isRepeatMiss ? [html("span.ji-miss", {}, "↻ "), prose(entry.reason)] : html("span.ji-quiet", {}, entry.reason)];
}

/**
 * Entries of caches of values stand under the trace that made them, and JAX's own after those.
 * @param {import("./data.js").Entry} entry
 */
function scopeHeading(entry) {
  if (!entry.reuse) return "Traced and compiled programs";
  const enclosing = [];
  for (let trace = entry.trace; trace; trace = trace.parent) enclosing.unshift(`${trace.kind} ${trace.name}`);
  return entry.trace ? `Trace ${entry.trace.id}: ${enclosing.join(" › ")}` : "Outside any trace";
}

/** @param {import("./store.js").Store} store */
export function cachesTab(store) {
  return tableTab(store, {
    rows: store.report.entries,
    columns: () => [
      { heading: "Entry", style: "name", cell: (x) => [html("span.ji-badge", {}, x.cache), html("b", { title: x.name }, x.name)] },
      { heading: "Hits", style: "number", cell: (x) => x.hits.toLocaleString("en") },
      { heading: "Time", style: "number", cell: (x) => x.time },
      { heading: "Why it missed", style: "wide", cell: reasonCell },
    ],
    groupOf: store.report.entries.some((entry) => entry.reuse) ? scopeHeading : undefined,
    select: (entry) => store.selectEntry(entry),
    isSelected: (entry) => entry === store.entry,
    isRelated: (entry) => Boolean(store.trace) && entry.trace === store.trace,
    whenEmpty: "Each call of a jitted function of yours appears here, as a hit or as a miss with its reason.",
  });
}
