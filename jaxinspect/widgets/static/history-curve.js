/** One scalar result over all steps. */

import { numberText } from "./charts.js";
import { button, fill, html, svg } from "./dom.js";
import { isNotebookKey } from "./focus.js";

/**
 * @typedef {object} Curve Each list has an entry for each bucket of steps.
 * @property {string} path
 * @property {?number} node The node that gives it.
 * @property {(?number)[]} low
 * @property {(?number)[]} high
 * @property {string[]} texts
 * @property {(?[number, string])[]} bad The first step that is not finite, and its value.
 * @property {boolean} isAbsolute Whether the result is complex.
 * @property {boolean} isCounter Whether it is a whole number that never falls, which needs little room.
 */
/** @typedef {{trace: number, name: string, count: number, bucket: number, curves: Curve[], omitted: number, layers: import("./history-layers.js").Layer[]}} History */

const [PLOT_WIDTH, PLOT_HEIGHT, PLOT_MARGIN] = [1000, 100, 6];
const WORTH_A_LOG_SCALE = 50;

/**
 * @param {History} history
 * @param {number} step
 * @returns {number} Its place along the chart, from 0 to 1.
 */
export function shareOfStep({ count }, step) {
  return (step + 0.5) / count;
}

/**
 * The outline of the band between each bucket's extremes. It breaks where a bucket has no finite value.
 * @param {History} history
 * @param {Curve} curve
 * @param {(value: number) => number} yOf
 */
function bandOf(history, { low, high }, yOf) {
  /** @type {string[][][]} */
  const pieces = [[]];
  low.forEach((bottom, index) => {
    const top = high[index];
    if (bottom === null || top === null) return void pieces.push([]);
    const x = PLOT_WIDTH * Math.min(shareOfStep(history, (index + 0.5) * history.bucket - 0.5), 1);
    pieces[pieces.length - 1].push([top, bottom].map((value) => `${x.toFixed(1)} ${yOf(value).toFixed(1)}`));
  });
  const outline = (/** @type {string[][]} */ points) => `M${[...points.map(([top]) => top), ...points.map(([, bottom]) => bottom).reverse()].join("L")}Z`;
  return pieces.filter((points) => points.length).map(outline).join("");
}

/**
 * @param {History} history
 * @param {Curve} curve
 * @returns {HTMLElement[]} A hatched strip over each run of buckets with a NaN or an infinity.
 */
function badStrips({ count, bucket }, { bad }) {
  return bad.flatMap((found, index) => {
    if (!found || bad[index - 1]) return [];
    const after = bad.indexOf(null, index);
    const [start, end] = [found[0] / count, after < 0 ? 1 : (after * bucket) / count];
    const title = `${numberText(found[1])} from step ${found[0].toLocaleString("en")}`;
    return [html("div.ji-not-finite", { title, style: { left: `${100 * start}%`, width: `${100 * (end - start)}%` } })];
  });
}

/**
 * @param {History} history
 * @param {Curve} curve
 * @param {number} step
 */
function readingAt({ bucket, count }, { texts, bad }, step) {
  const index = Math.floor(step / bucket);
  const [first, last] = [index * bucket, Math.min((index + 1) * bucket, count) - 1].map((x) => x.toLocaleString("en"));
  const found = bad[index];
  const value = [texts[index], found && numberText(found[1])].filter(Boolean).join(", and ") || "not read";
  return `${value} ${first === last ? `at step ${first}` : `in steps ${first} to ${last}`}`;
}

/**
 * @param {History} history
 * @param {Curve} curve
 * @param {(step: number, opensGraph: boolean) => void} choose
 * @returns {{element: HTMLElement, show: (step: number, marked: number[]) => void}}
 */
export function curveChart(history, curve, choose) {
  const { count, bucket } = history;
  const finite = [...curve.low, ...curve.high].filter((x) => x !== null);
  const [least, most] = [Math.min(...finite), Math.max(...finite)];
  const canBeLog = !curve.isCounter && least > 0 && least < most;
  let [isLog, current] = [canBeLog && most / least > WORTH_A_LOG_SCALE, 0];

  const band = svg("path");
  const scaleButton = button("log", `Logarithmic scale for ${curve.path}`, () => draw(!isLog));
  const draw = (/** @type {boolean} */ wantsLog) => {
    isLog = wantsLog;
    const scaled = isLog ? Math.log : (/** @type {number} */ x) => x / 2; // Halved, so that the span cannot overflow.
    const share = (/** @type {number} */ x) => (least < most ? (scaled(x) - scaled(least)) / (scaled(most) - scaled(least)) : 0.5);
    band.setAttribute("d", bandOf(history, curve, (x) => PLOT_HEIGHT - PLOT_MARGIN - share(x) * (PLOT_HEIGHT - 2 * PLOT_MARGIN)));
    scaleButton.setAttribute("aria-pressed", String(isLog));
  };
  draw(isLog);

  const stepUnder = (/** @type {MouseEvent} */ event) => {
    const { left, width } = plot.getBoundingClientRect();
    const step = Math.max(0, Math.min(Math.floor(((event.clientX - left) / width) * count), count - 1));
    const index = Math.floor(step / bucket);
    // Where a bucket hides the start of a NaN, that is the step that was meant.
    return (!curve.bad[index - 1] && curve.bad[index]?.[0]) || step;
  };
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    const page = Math.ceil(count / 20);
    /** @type {Record<string, number>} */
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageDown: -page, PageUp: page, Home: -count, End: count, Enter: 0 };
    if (!(event.key in moves) || isNotebookKey(event)) return;
    event.preventDefault();
    choose(Math.max(0, Math.min(current + moves[event.key], count - 1)), event.key === "Enter");
  };
  const reading = html("span.ji-reading");
  const lines = html("div");
  const listeners = {
    onkeydown,
    onclick: (/** @type {MouseEvent} */ event) => choose(stepUnder(event), event.detail > 1),
    onmousemove: (/** @type {MouseEvent} */ event) => fill(reading, readingAt(history, curve, stepUnder(event))),
    onmouseleave: () => fill(reading, readingAt(history, curve, current)),
  };
  const picture = svg("svg", { viewBox: `0 0 ${PLOT_WIDTH} ${PLOT_HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" }, band);
  const slider = { role: "slider", tabindex: 0, "aria-label": curve.path, "aria-valuemin": 0, "aria-valuemax": count - 1 };
  const plot = html("div.ji-plot", { ...slider, ...listeners }, badStrips(history, curve), picture, lines);
  const ends = finite.length ? [...new Set([most, least])] : [];
  const digits = (/** @type {number} */ x) => (numberText(least) === numberText(most) && least < most ? x.toPrecision(7) : numberText(x));
  const axis = html("div.ji-plot-axis.ji-quiet", {}, ends.map((x) => html("span", {}, digits(x))));
  const heading = html("div.ji-plot-heading", {}, html("code.ji-path", {}, curve.isAbsolute ? `|${curve.path}|` : curve.path), reading, canBeLog && scaleButton);

  const show = (/** @type {number} */ step, /** @type {number[]} */ marked) => {
    current = step;
    const line = (/** @type {string} */ style, /** @type {number} */ at) => html(`div.${style}`, { style: { left: `${100 * shareOfStep(history, at)}%` } });
    fill(lines, marked.map((at) => line("ji-finding-line", at)), line("ji-step-line", step));
    fill(reading, readingAt(history, curve, step));
    plot.setAttribute("aria-valuenow", String(step));
    plot.setAttribute("aria-valuetext", readingAt(history, curve, step));
  };
  return { element: html(`div.ji-history-curve${curve.isCounter ? ".counter" : ""}`, {}, heading, axis, plot), show };
}
