/** The Callbacks tab: where the program leaves the device for Python. */

import { isUnseen } from "./details-calls.js";
import { html } from "./dom.js";
import { tableTab } from "./table.js";

/** @param {import("./data.js").Callback} callback */
function callbackCell(callback) {
  const failure = callback.errors > 0 && html("span.ji-badge.error", {}, `✕ ${callback.errors.toLocaleString("en")} raised`);
  const place = html("div.ji-quiet", {}, html("span.ji-badge", {}, callback.kind), callback.at?.label);
  return [html("div", { title: callback.name }, html("b", {}, callback.name), failure), place];
}

/** @param {import("./data.js").Callback} callback */
function typesCell(callback) {
  const device = callback.device && html("span.ji-badge.device", {}, callback.device);
  const rules = Object.entries(callback.rules).map((rule) => rule.join(" "));
  const bindings = callback.bindings > 1 && `traced ×${callback.bindings.toLocaleString("en")}`;
  const scope = callback.trace?.id >= 0 && `in trace ${callback.trace.id}`;
  const facts = [scope, bindings, callback.inlined && "inlined", callback.moved, ...rules].filter(Boolean).join(" · ");
  return [html("code", {}, callback.signature), html("div.ji-quiet", {}, device, facts)];
}

/** @param {import("./store.js").Store} store */
export function callbacksTab(store) {
  return tableTab(store, {
    rows: store.report.callbacks,
    columns: () => [
      { heading: "Callback", style: "name", cell: callbackCell },
      { heading: "Calls", style: "number", cell: (x) => x.callsText },
      { heading: "Time", style: "number", cell: (x) => (isUnseen(x) ? "-" : x.time) },
      { heading: "Types", style: "wide", cell: typesCell },
    ],
    select: (callback) => store.selectCallback(callback),
    isSelected: (callback) => callback === store.callback,
    isRelated: (callback) => Boolean(store.trace) && callback.trace === store.trace,
    whenEmpty: "Each pure_callback, io_callback, debug.callback, debug.print and accelerated subcall appears here, with its calls.",
  });
}
