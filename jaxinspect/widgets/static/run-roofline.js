/** A profile's boxes and lines, against the rates that its device can reach. */

import { html } from "./dom.js";
import { percentOf, preciseTime, widthOf } from "./run-units.js";
import { tableTab } from "./table.js";

/**
 * @typedef {object} ThroughputRow
 * @property {number} id
 * @property {string} group
 * @property {string} name
 * @property {string} detail
 * @property {?number} node
 * @property {number} seconds
 * @property {?("compute" | "memory")} bound
 * @property {Record<"compute" | "memory", {rate: string, share: number}>} limits
 */

/**
 * @param {ThroughputRow} row
 * @param {"compute" | "memory"} limit
 */
function rateCell({ bound, limits }, limit) {
  if (!bound) return html("span.ji-quiet", {}, "?");
  const { rate, share } = limits[limit];
  const figures = html("div", {}, html(limit === bound ? "b" : "span", {}, rate), html("span.ji-quiet", {}, percentOf(share, 1)));
  const bar = html(limit === bound ? "span.ji-fill.run" : "span.ji-fill", { style: { width: widthOf(Math.min(share, 1), 1) } });
  return [figures, html("div.ji-stage", {}, bar)];
}

/**
 * @param {any} store
 * @param {{heading: string, rows: ThroughputRow[]}} roofline
 * @param {(node: ?number, box?: string) => void} selectNode
 * @returns {HTMLElement[]}
 */
export function rooflineView(store, { heading, rows }, selectNode) {
  /** @type {?ThroughputRow} */
  let chosen = null;
  /** @param {ThroughputRow} row */
  const what = (row) => [html("b", {}, row.name), html("code.ji-quiet", { title: row.detail }, row.detail)];
  const table = tableTab(store, {
    rows,
    columns: () => [
      { heading: "", style: "what", cell: what },
      { heading: "Time", style: "number", cell: (x) => preciseTime(x.seconds) },
      { heading: "Of a large product", style: "cost", cell: (x) => rateCell(x, "compute") },
      { heading: "Of a large copy", style: "cost", cell: (x) => rateCell(x, "memory") },
      { heading: "Bound", style: "bound", cell: (x) => x.bound ?? html("span.ji-quiet", { title: "Most of its time is in operations whose work XLA does not state" }, "not known") },
    ],
    groupOf: (row) => row.group,
    select: (row) => {
      chosen = row;
      selectNode(row.node, row.group === "Boxes" ? row.name : undefined);
      table.update();
    },
    isSelected: (row) => row === chosen,
    isRelated: () => false,
    whenEmpty: "",
  });
  table.element.classList.add("ji-costs", "ji-roofline");
  table.update();
  return [html("p.ji-roofline-heading.ji-quiet", {}, heading), table.element];
}
