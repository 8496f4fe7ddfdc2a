/** Bytes over XLA's schedule, stacked by role, and the bytes that stay alive over a recording's calls. */

import { html, svg } from "./dom.js";

/**
 * @typedef {{name: string, nbytes: number, role: string, more: string, module: string, node: ?number, at: string, text: string}} PeakRow
 * @typedef {{action: string, node: ?number, peak: number, work: string, at: string, text: string}} MemoryAdvice
 * @typedef {object} MemoryReport
 * @property {?number} trace
 * @property {string} name
 * @property {string} heading
 * @property {string} backend
 * @property {number} peak
 * @property {?number} limit
 * @property {Record<string, number>} roles
 * @property {Record<string, number[]>} schedule
 * @property {number} peakPoint
 * @property {string} peakAt
 * @property {PeakRow[]} lines
 * @property {PeakRow[]} arguments
 * @property {[string, number][]} layers
 * @property {Record<number, number>} byNode
 * @property {string[]} notes
 * @property {MemoryAdvice[]} advice
 * @property {string} [verdict] Why there is no advice.
 */

/** From the bottom of the stack: what is there throughout comes first. */
const STACKED_ROLES = ["constants", "arguments", "results", "saved", "temporary"];
const [STACK_WIDTH, STACK_HEIGHT] = [1000, 100];
/** A limit that is more times the peak than this would flatten the chart, so it is only named. */
const FURTHEST_LIMIT = 4;
const THINNEST_LABELLED = 0.11;

/**
 * As `size` in Python writes it.
 * @param {number} bytes
 * @returns {string}
 */
export function byteText(bytes) {
  const power = Math.min(Math.max(Math.floor(Math.log2(bytes) / 10), 0), 4);
  const scaled = bytes / 1024 ** power;
  return `${scaled.toFixed(scaled >= 10 || scaled % 1 === 0 ? 0 : 1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * @param {number[]} heights One for each point, which has a width of its own.
 * @param {number} top
 * @returns {string[]} The corners of the steps, from left to right.
 */
function stepCorners(heights, top) {
  const xOf = (/** @type {number} */ point) => ((STACK_WIDTH * point) / heights.length).toFixed(1);
  return heights.flatMap((bytes, point) => [point, point + 1].map((edge) => `${xOf(edge)} ${(STACK_HEIGHT * (1 - bytes / top)).toFixed(2)}`));
}

/**
 * @param {MemoryReport} report
 * @param {?number} budget
 * @returns {HTMLElement}
 */
export function scheduleChart({ schedule, peak, peakPoint, peakAt, limit, backend, roles }, budget) {
  const limitName = backend === "cpu" ? "host memory" : "device limit";
  const given = /** @type {[string, string, ?number][]} */ ([["limit", limitName, limit], ["budget", "budget", budget]]);
  const limits = given.flatMap(([style, name, bytes]) => (bytes && bytes <= FURTHEST_LIMIT * peak ? [{ style, name, bytes }] : []));
  const top = 1.14 * Math.max(peak, 1, ...limits.map((x) => x.bytes));
  const count = schedule.arguments.length;
  let floor = schedule.arguments.map(() => 0);
  const peakShare = (peakPoint + 0.5) / count;
  const side = peakShare > 0.5 ? "before" : "after";
  const bands = STACKED_ROLES.filter((role) => schedule[role].some(Boolean)).map((role) => {
    const [below, above] = [floor, floor.map((bytes, point) => bytes + schedule[role][point])];
    floor = above;
    const d = `M${[...stepCorners(above, top), ...stepCorners(below, top).reverse()].join("L")}Z`;
    const middle = { left: `${100 * peakShare}%`, bottom: `${(50 * (above[peakPoint] + below[peakPoint])) / top}%` };
    const label = schedule[role][peakPoint] > THINNEST_LABELLED * top && html(`span.ji-band-name.${side}`, { style: middle }, role);
    return { path: svg("path", { class: role, d }, svg("title", {}, role)), label };
  });
  const level = (/** @type {string} */ style, /** @type {number} */ bytes, /** @type {string} */ words) =>
    html(`div.ji-level.${style}`, { style: { bottom: `${(100 * bytes) / top}%` } }, html("span", {}, words));
  const description = `Bytes over the schedule. The peak is ${byteText(peak)}.`;
  const plot = html(
    "div.ji-memory-plot",
    { role: "img", "aria-label": description },
    svg("svg", { viewBox: `0 0 ${STACK_WIDTH} ${STACK_HEIGHT}`, preserveAspectRatio: "none" }, bands.map((x) => x.path)),
    html("div.ji-peak-line", { style: { left: `${100 * peakShare}%`, height: `${(100 * peak) / top}%` } }),
    bands.map((x) => x.label),
    level("peak", peak, `peak ${byteText(peak)}${peakAt && `, at ${peakAt}`}`),
    limits.map(({ style, name, bytes }) => level(style, bytes, `${name} ${byteText(bytes)}`)),
  );
  const key = STACKED_ROLES.filter((role) => roles[role]).map((role) => html("span", {}, html(`i.${role}`), `${role} ${byteText(roles[role])}`));
  const far = limit && limit > FURTHEST_LIMIT * peak ? html("span.ji-quiet", {}, `${limitName} ${byteText(limit)}`) : null;
  const axis = html("div.ji-axis.ji-quiet", {}, html("span", {}, "call starts"), html("span", {}, "XLA's schedule, with each loop once"), html("span", {}, "returns"));
  return html("div.ji-memory-chart", {}, plot, axis, html("div.ji-memory-key", {}, key, far));
}

/**
 * @param {{calls: number[], nbytes: number[]}} alive
 * @returns {HTMLElement}
 */
export function aliveChart({ calls, nbytes }) {
  const [last, most] = [calls[calls.length - 1], Math.max(...nbytes, 1)];
  const places = calls.map((call, index) => [call / last, nbytes[index] / (1.1 * most)]);
  const d = `M${places.map(([x, y]) => `${STACK_WIDTH * x} ${STACK_HEIGHT * (1 - y)}`).join("L")}`;
  const dots = places.map(([x, y], index) => {
    const title = `${byteText(nbytes[index])} after ${calls[index].toLocaleString("en")} calls`;
    return html("i.ji-sample", { title, style: { left: `${100 * x}%`, bottom: `${100 * y}%` } });
  });
  const line = svg("svg", { viewBox: `0 0 ${STACK_WIDTH} ${STACK_HEIGHT}`, preserveAspectRatio: "none" }, svg("path", { class: "trend", d }));
  const plot = html("div.ji-memory-plot.short", { role: "img", "aria-label": "Bytes alive after each sampled call" }, line, dots);
  const axis = html("div.ji-axis.ji-quiet", {}, html("span", {}, "0"), html("span", {}, `0 to ${byteText(most)}, at the sampled calls`), html("span", {}, `${last.toLocaleString("en")} calls`));
  return html("div.ji-memory-chart", {}, plot, axis);
}
