/** The Callbacks tab: where the program leaves the device for Python. */

import { html } from "./dom.js";
import { tableTab } from "./table.js";

/** @param {import("./store.js").Store} store */
export function callbacksTab(store) {
  return tableTab(store, {
    rows: store.report.callbacks,
    columns: () => [
      { heading: "Callback", style: "name", cell: (x) => [html("span.ji-badge", {}, x.kind), html("b", {}, x.name)] },
      { heading: "Bound at", style: "place", cell: (x) => x.at?.label },
      { heading: "Calls", style: "number", cell: (x) => x.calls.toLocaleString("en") },
      { heading: "Host time", style: "number", cell: (x) => x.time },
      { heading: "Types", style: "wide", cell: (x) => html("code", {}, x.signature) },
    ],
    select: (callback) => store.selectCallback(callback),
    isSelected: (callback) => callback === store.callback,
    isRelated: (callback) => Boolean(store.trace) && callback.trace === store.trace,
    whenEmpty: "Each pure_callback, io_callback, debug.callback and debug.print appears here, with its calls.",
  });
}
