/** The cells of one task in a sweep's table. */

import { counted, html, prose, svg } from "./dom.js";

/**
 * @typedef {object} SweepRow
 * @property {string} label
 * @property {"waiting" | "running" | "done" | "failed" | "cancelled"} state
 * @property {string} value
 * @property {(number | null)[]} curve From 0 to 1. Null where the loss is not finite.
 * @property {number} steps
 * @property {string} compile
 * @property {string} run
 * @property {string} error
 * @property {[string, string][]} findings The severity and title of each.
 * @property {[string, string][]} arguments The name and text of each that varies.
 * @property {[string, string][]} metrics
 */

const STATE_MARKS = { waiting: "○", running: "◐", done: "✓", failed: "✕", cancelled: "–" };
const [CURVE_WIDTH, CURVE_HEIGHT, CURVE_MARGIN] = [104, 24, 4];

/** @param {SweepRow} row A cross marks where the loss stopped being finite. */
function lossCurve({ curve, steps }) {
  if (!curve.length) return null;
  const xOf = (index) => CURVE_MARGIN + (index / Math.max(curve.length - 1, 1)) * (CURVE_WIDTH - 2 * CURVE_MARGIN);
  const yOf = (height) => CURVE_MARGIN + (1 - height) * (CURVE_HEIGHT - 2 * CURVE_MARGIN);
  const points = curve.flatMap((height, index) => (height === null ? [] : [[xOf(index), yOf(height)]]));
  const [x, y] = [xOf(curve.length - 1), points.at(-1)?.[1] ?? yOf(0.5)];
  const hasDiverged = curve.at(-1) === null;
  const end = hasDiverged ? svg("path", { d: `M${x - 3},${y - 3}l6,6m0,-6l-6,6` }) : svg("circle", { cx: x, cy: y, r: 2 });
  const label = `The loss over ${counted(steps, "step")}${hasDiverged ? ", which ends not finite" : ""}`;
  const box = { class: "ji-curve", width: CURVE_WIDTH, height: CURVE_HEIGHT, role: "img", "aria-label": label };
  return svg("svg", box, svg("title", {}, label), svg("polyline", { points: points.join(" ") }), end);
}

/** @param {SweepRow} row */
function remarkOf({ error, findings, state }) {
  const said = [...(error ? [[state, error]] : []), ...findings];
  if (!said.length) return null;
  const [level, text] = said[0];
  const title = said.map((pair) => pair.join(": ")).join("\n");
  const more = said.length > 1 && html("span.ji-quiet", {}, `+${said.length - 1}`);
  return html("div.ji-remark", { title, "data-level": level }, !error && html("b", {}, level), html("span", {}, error ? text : prose(text)), more);
}

/**
 * @param {SweepRow[]} rows
 * @returns {{heading: string, style: string, cell: (row: SweepRow) => import("./dom.js").Child}[]}
 */
export function sweepColumns(rows) {
  const named = (field, style) =>
    [...new Set(rows.flatMap((row) => row[field].map(([name]) => name)))].map((heading) => ({ heading, style, cell: (row) => new Map(row[field]).get(heading) }));
  const metrics = named("metrics", "number metric");
  return [
    { heading: "Task", style: "name", cell: (row) => html("b", { title: row.label }, row.label) },
    ...named("arguments", "argument"),
    { heading: "State", style: "state", cell: (row) => `${STATE_MARKS[row.state]} ${row.state}` },
    { heading: "Loss", style: "curve", cell: lossCurve },
    ...(metrics.length && !rows.some((row) => row.value) ? [] : [{ heading: "Value", style: "number value", cell: (row) => row.value }]),
    ...metrics,
    { heading: "Compile", style: "number time", cell: (row) => row.compile },
    { heading: "Run", style: "number time", cell: (row) => row.run },
    { heading: "Findings", style: "remark", cell: remarkOf },
  ];
}
