/** The error of each operation, in the order that they run. */

import { numberText } from "./charts.js";
import { html, svg } from "./dom.js";

/** @typedef {[node: number, error: number | string, phase: string, label: string]} ErrorPoint */

const ERROR_PLOT = { width: 560, height: 150, left: 44, right: 8, top: 16, bottom: 18 };
const MOST_ERROR_MARKS = 400;

/**
 * The largest of each stretch, so that a thin spike stays.
 * @param {ErrorPoint[]} points
 * @param {?number} first The node that must stay.
 * @returns {number[]} Indices into `points`.
 */
function thinnedErrors(points, first) {
  const size = Math.ceil(points.length / MOST_ERROR_MARKS);
  const weight = (/** @type {number} */ index) => (points[index][0] === first ? Infinity : Math.min(Number(points[index][1]), Number.MAX_VALUE));
  const kept = [];
  for (let start = 0; start < points.length; start += size) {
    const stretch = points.slice(start, start + size).map((_, offset) => start + offset);
    kept.push(stretch.reduce((a, b) => (weight(b) > weight(a) ? b : a)));
  }
  return kept;
}

/**
 * @param {{points: ErrorPoint[], tolerance: number, first: ?{node: ?number}}} comparison
 * @param {(node: number) => void} select
 * @returns {{element: HTMLElement, show: (node: ?number) => void}}
 */
export function errorChart({ points, tolerance, first }, select) {
  const { width, height, left, right, top, bottom } = ERROR_PLOT;
  const errors = points.map((point) => Number(point[1])).filter((error) => error > 0 && error < Infinity);
  const low = Math.max(Math.floor(Math.log10(errors.reduce((a, b) => Math.min(a, b), tolerance / 100))), Math.floor(Math.log10(tolerance)) - 6);
  const high = Math.ceil(Math.log10(errors.reduce((a, b) => Math.max(a, b), tolerance * 10)));
  const x = (/** @type {number} */ index) => left + 6 + ((width - left - right - 12) * index) / Math.max(points.length - 1, 1);
  const y = (/** @type {number} */ error) => top + (height - top - bottom) * (1 - Math.min(Math.max((Math.log10(error) - low) / (high - low), 0), 1));
  const stride = Math.ceil((high - low) / 5);
  const decades = Array.from({ length: Math.floor((high - low) / stride) + 1 }, (_, index) => 10 ** (high - index * stride));
  const grid = decades.map((error) => [
    svg("line", { class: "grid", x1: left, x2: width - right, y1: y(error), y2: y(error) }),
    svg("text", { x: left - 5, y: y(error) + 3, "text-anchor": "end" }, numberText(error)),
  ]);
  const kept = thinnedErrors(points, first?.node ?? null);
  const radius = kept.length > 100 ? 1.8 : 3;
  const marks = kept.map((index) => {
    const [node, error, phase, label] = points[index];
    const [cx, cy, title] = [x(index), y(Number(error)), svg("title", {}, `${label}: ${numberText(error)}`)];
    const common = { class: `mark ${phase}`, "data-node": node, onclick: () => select(node) };
    return phase === "backward" ? svg("rect", { ...common, x: cx - radius, y: cy - radius, width: 2 * radius, height: 2 * radius }, title) : svg("circle", { ...common, cx, cy, r: radius }, title);
  });
  const parting = points.findIndex((point) => point[0] === first?.node);
  const isLate = parting > points.length / 2;
  const flag = parting >= 0 && [
    svg("line", { class: "parting", x1: x(parting), x2: x(parting), y1: 4, y2: height - bottom }),
    svg("text", { class: "parting", x: x(parting) + (isLate ? -4 : 4), y: 10, "text-anchor": isLate ? "end" : "start" }, "they part"),
  ];
  const limit = svg("line", { class: "tolerance", x1: left, x2: width - right, y1: y(tolerance), y2: y(tolerance) });
  const ring = svg("circle", { class: "ring", r: 6 });
  const caption = svg("text", { x: width - right, y: height - 4, "text-anchor": "end" }, `${points.length.toLocaleString("en")} operations, in the order that they run →`);
  let current = -1;
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    const next = { ArrowRight: current + 1, ArrowLeft: current - 1, Home: 0, End: points.length - 1 }[event.key];
    if (next === undefined || !points[next]) return;
    event.preventDefault();
    select(points[next][0]);
  };
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "slider", tabindex: 0, "aria-label": "Error by operation", onkeydown }, grid, limit, flag, caption, marks, ring);
  const hasBackward = points.some((point) => point[2] === "backward");
  const key = html("div.ji-quiet", {}, hasBackward && [html("span.forward", {}, "●"), " forward  ", html("span.backward", {}, "■"), " backward  "], "╌ what rounding explains");
  const show = (/** @type {?number} */ node) => {
    current = points.findIndex((point) => point[0] === node);
    ring.style.display = current < 0 ? "none" : "";
    if (current < 0) return;
    ring.setAttribute("cx", String(x(current)));
    ring.setAttribute("cy", String(y(Number(points[current][1]))));
    chart.setAttribute("aria-valuetext", `${points[current][3]}: ${numberText(points[current][1])}`);
  };
  return { element: html("section.ji-error-chart", {}, html("header", {}, html("b", {}, "Relative error"), key), chart), show };
}
