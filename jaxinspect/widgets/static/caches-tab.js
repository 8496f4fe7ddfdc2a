/** The Caches tab: each entry, its hits, and why it had to be made. */

import { html, prose } from "./dom.js";
import { tableTab } from "./table.js";

/** @param {import("./data.js").Entry} entry */
function reasonCell(entry) {
  return entry.isRepeatMiss ? [html("span.ji-miss", {}, "↻ "), prose(entry.reason)] : html("span.ji-quiet", {}, entry.reason);
}

/** @param {import("./store.js").Store} store */
export function cachesTab(store) {
  return tableTab(store, {
    rows: store.report.entries,
    columns: () => [
      { heading: "Entry", style: "name", cell: (x) => [html("span.ji-badge", {}, x.cache), html("b", {}, x.name)] },
      { heading: "Hits", style: "number", cell: (x) => x.hits.toLocaleString("en") },
      { heading: "Time", style: "number", cell: (x) => x.time },
      { heading: "Why it missed", style: "wide", cell: reasonCell },
    ],
    select: (entry) => store.selectEntry(entry),
    isSelected: (entry) => entry === store.entry,
    isRelated: (entry) => Boolean(store.trace) && entry.trace === store.trace,
    whenEmpty: "Each call of a jitted function of yours appears here, as a hit or as a miss with its reason.",
  });
}
