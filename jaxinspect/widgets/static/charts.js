/** Pictures of one array: its histogram, and a heatmap of one slice. */

import { counted, html, svg } from "./dom.js";

const CHART_WIDTH = 240;
const MOST_HEIGHT = 190;

/** @param {number | string} number */
export function numberText(number) {
  const x = Number(number);
  if (!Number.isFinite(x)) return Number.isNaN(x) ? "NaN" : x > 0 ? "inf" : "-inf";
  if (Number.isInteger(x) && Math.abs(x) < 1e5) return `${x}`;
  const isPlain = Math.abs(x) >= 1e-3 && Math.abs(x) < 1e4;
  return isPlain ? `${Number(x.toPrecision(3))}` : x.toExponential(1).replace(".0", "").replace("+", "");
}

/** @param {{histogram: number[], figures: {min: number, max: number}}} array */
export function histogramChart({ histogram, figures: { min, max } }) {
  const [step, height, tallest] = [CHART_WIDTH / histogram.length, 44, Math.max(...histogram)];
  const edge = (index) => numberText(min + (max / histogram.length - min / histogram.length) * index);
  const bars = histogram.map((count, index) => {
    const size = count && Math.max((height * count) / tallest, 1.5);
    const title = svg("title", {}, `${edge(index)} to ${edge(index + 1)}: ${counted(count, "element")}`);
    return svg("rect", { x: index * step, y: height - size, width: step - 1, height: size }, title);
  });
  const chart = svg("svg", { viewBox: `0 0 ${CHART_WIDTH} ${height}`, role: "img", "aria-label": "Histogram" }, bars);
  return html("div.ji-histogram", {}, chart, html("div.ji-axis.ji-quiet", {}, html("span", {}, numberText(min)), html("span", {}, numberText(max))));
}

/**
 * Zero is blank, and each sign has a hue. Cells that are not finite carry a sign too.
 * @param {{cells: (number|string)[][], cellSize: number[], index: number[], rank: number}} array
 */
export function heatmapChart({ cells, cellSize, index, rank }) {
  const numbers = cells.map((row) => row.map(Number));
  const largest = Math.max(0, ...numbers.flat().filter(Number.isFinite).map(Math.abs));
  const width = Math.min(CHART_WIDTH / cells[0].length, 48);
  const height = Math.min(MOST_HEIGHT / cells.length, cells.length > 1 && width < 40 ? Math.max(width, 6) : 20);
  const hasRoom = width >= 40 && height >= 12;
  const span = (at, size) => (size > 1 ? `${at * size}:${(at + 1) * size}` : at);
  const cell = (number, row, column) => {
    const [x, y, isFinite] = [column * width, row * height, Number.isFinite(number)];
    const share = Math.round((hasRoom ? 45 : 100) * (Math.abs(number) / largest || 0));
    const fill = isFinite ? `color-mix(in oklab, var(--ji-${number < 0 ? "forward" : "backward"}) ${share}%, var(--ji-wash))` : "var(--ji-ink)";
    const place = [...index, ...(rank > 1 ? [span(row, cellSize[0])] : []), span(column, cellSize[1])];
    const words = hasRoom ? numberText(number) : !isFinite && Math.min(width, height) >= 7 && (Number.isNaN(number) ? "✕" : "∞");
    const size = { fontSize: `${Math.min(width, height, 10)}px` };
    return [
      svg("rect", { x, y, width, height, class: !isFinite && "nonfinite", style: { fill } }, svg("title", {}, `[${place.join(", ")}] ${numberText(number)}`)),
      words && svg("text", { x: x + width / 2, y: y + height / 2, class: !isFinite && "nonfinite", style: size }, words),
    ];
  };
  const attributes = { viewBox: `0 0 ${CHART_WIDTH} ${height * cells.length}`, role: "img", "aria-label": "Heatmap" };
  const swatch = (style, words) => html("span", {}, html(`i.${style}`), words);
  const has = (test) => numbers.some((row) => row.some(test));
  const key = [
    !hasRoom && has((x) => x < 0 && Number.isFinite(x)) && swatch("negative", numberText(-largest)),
    !hasRoom && swatch("zero", "0"),
    !hasRoom && has((x) => x > 0 && Number.isFinite(x)) && swatch("positive", numberText(largest)),
    !hasRoom && has((x) => !Number.isFinite(x)) && swatch("nonfinite", "not finite"),
    cellSize[0] * cellSize[1] > 1 && html("span", {}, `A cell is the extreme of ${cellSize.join("×")}.`),
  ];
  return html("div.ji-heatmap", {}, svg("svg", attributes, numbers.map((row, i) => row.map((x, j) => cell(x, i, j)))), html("div.ji-quiet", {}, key));
}
