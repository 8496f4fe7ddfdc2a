/** The size of each layer's activation, gradient or update, by step. */

import { numberText } from "./charts.js";
import { fill, html } from "./dom.js";
import { isNotebookKey } from "./focus.js";

/** @typedef {"activation" | "gradient" | "update"} Quantity */
/** @typedef {{step: number, path: string, node: ?number} & Record<Quantity, number | string | null>} Layer */

/** Either side of the median. Without a limit, one step that overflows would flatten all the others. */
const MOST_DECADES = 4;

/**
 * @param {number[]} sizes
 * @returns {{share: (size: number) => number, labels: string[]}} A log scale, and the words for its two ends.
 */
function layerScale(sizes) {
  const powers = sizes.filter((x) => Number.isFinite(x) && x > 0).map(Math.log10).sort((a, b) => a - b);
  const [least, median, most] = powers.length ? [0, powers.length >> 1, powers.length - 1].map((index) => powers[index]) : [0, 0, 0];
  const low = Math.floor(Math.max(least, median - MOST_DECADES));
  const high = Math.max(Math.ceil(Math.min(most, median + MOST_DECADES)), low + 1);
  const share = (/** @type {number} */ size) => Math.max(0, Math.min((Math.log10(size) - low) / (high - low), 1));
  return { share, labels: [(least < low ? "≤ " : "") + numberText(`1e${low}`), (most > high ? "≥ " : "") + numberText(`1e${high}`)] };
}

/**
 * @param {KeyboardEvent} event
 * @param {HTMLElement[][]} cells
 */
function moveInGrid(event, cells) {
  const cell = /** @type {HTMLElement} */ (event.target);
  const row = cells.findIndex((line) => line.includes(cell));
  if (row < 0 || isNotebookKey(event)) return;
  const column = cells[row].indexOf(cell);
  /** @type {Record<string, number[]>} */
  const places = { ArrowUp: [row - 1, column], ArrowDown: [row + 1, column], ArrowLeft: [row, column - 1], ArrowRight: [row, column + 1], Home: [row, 0], End: [row, cells[row].length - 1] };
  if (event.key !== "Enter" && !(event.key in places)) return;
  event.preventDefault();
  if (event.key === "Enter") return cell.click();
  const [toRow, toColumn] = places[event.key];
  cells[toRow]?.[toColumn]?.focus();
}

/**
 * A cell's bar and its colour both say the size.
 * @param {Layer[]} layers
 * @param {Quantity} quantity
 * @param {(layer: Layer) => void} choose
 * @returns {{element: HTMLElement, show: (step: number) => void}}
 */
export function layerHeatmap(layers, quantity, choose) {
  const steps = [...new Set(layers.map((x) => x.step))].sort((a, b) => a - b);
  const byPath = Map.groupBy(layers, (x) => x.path);
  const { share, labels } = layerScale(layers.map((x) => Number(x[quantity])));
  const reading = html("span.ji-reading", {}, "Click a cell to open its layer at that step.");
  const cellOf = (/** @type {Layer | undefined} */ layer) => {
    if (!layer) return html("td", { tabindex: -1 }, "–");
    const size = layer[quantity];
    const words = `${layer.path} at step ${layer.step.toLocaleString("en")}: ${size === null ? "unknown" : numberText(size)}`;
    const tell = () => fill(reading, words);
    const cell = html("td", { tabindex: -1, "aria-label": words, onclick: () => choose(layer), onmouseenter: tell, onfocus: tell });
    if (typeof size === "number") cell.style.setProperty("--share", `${Math.round(100 * share(size))}%`);
    cell.className = typeof size === "number" ? "sized" : size === null ? "" : "not-finite";
    return fill(cell, size === null ? "–" : size === "NaN" ? "✕" : typeof size === "string" ? "∞" : size === 0 && "0");
  };
  const cells = [...byPath.values()].map((own) => steps.map((step) => cellOf(own.find((x) => x.step === step))));
  let entry = cells[0][0];
  entry.tabIndex = 0;
  const onfocusin = (/** @type {FocusEvent} */ event) => {
    entry.tabIndex = -1;
    entry = /** @type {HTMLElement} */ (event.target);
    entry.tabIndex = 0;
  };
  const headings = steps.map((step) => html("th", { scope: "col" }, html("span", {}, step.toLocaleString("en"))));
  const rows = [...byPath.keys()].map((path, index) => html("tr", {}, html("th", { scope: "row", title: path }, html("bdi", {}, path)), cells[index]));
  const attributes = { role: "grid", "aria-label": `RMS of each layer's ${quantity}`, onfocusin, onkeydown: (/** @type {KeyboardEvent} */ event) => moveInGrid(event, cells) };
  const table = html("table", attributes, html("thead", {}, html("tr", {}, html("th", { scope: "row" }, "step"), headings)), html("tbody", {}, rows));
  const hasBad = layers.some((x) => typeof x[quantity] === "string");
  const legend = html("div.ji-legend", {}, html("span.ji-ramp", {}, labels[0], html("span"), labels[1]), hasBad && html("span.ji-flag", {}, "✕ NaN, ∞ infinite"), reading);
  const show = (/** @type {number} */ step) => headings.forEach((heading, index) => heading.setAttribute("aria-current", String(steps[index] === step)));
  return { element: html("div.ji-layers", {}, legend, html("div", {}, table)), show };
}
