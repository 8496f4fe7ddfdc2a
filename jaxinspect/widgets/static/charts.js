/** Pictures of one array: its histogram, and a heatmap of one slice. */

import { counted, html, svg } from "./dom.js";

const CHART_WIDTH = 240;
const MOST_HEIGHT = 190;
const LETTER_WIDTH = 0.61;

/** @param {number | string} number */
export function numberText(number) {
  const x = Number(number);
  if (!Number.isFinite(x)) return Number.isNaN(x) ? "NaN" : x > 0 ? "inf" : "-inf";
  if (Number.isInteger(x) && Math.abs(x) < 1e5) return `${x}`;
  const isPlain = Math.abs(x) >= 1e-3 && Math.abs(x) < 1e4;
  return isPlain ? `${Number(x.toPrecision(3))}` : x.toExponential(1).replace(".0", "").replace("+", "");
}

/** @param {{histogram: number[], edgeTexts: string[], figureTexts: {min: string, max: string}}} array */
export function histogramChart({ histogram, edgeTexts, figureTexts: { min, max } }) {
  const [step, height, tallest] = [CHART_WIDTH / histogram.length, 44, Math.max(...histogram)];
  const bars = histogram.map((count, index) => {
    const size = count && Math.max((height * count) / tallest, 1.5);
    const title = svg("title", {}, `${edgeTexts[index]} to ${edgeTexts[index + 1]}: ${counted(count, "element")}`);
    return svg("rect", { x: index * step, y: height - size, width: step - 1, height: size }, title);
  });
  const chart = svg("svg", { viewBox: `0 0 ${CHART_WIDTH} ${height}`, role: "img", "aria-label": "Histogram" }, bars);
  return html("div.ji-histogram", {}, chart, html("div.ji-axis.ji-quiet", {}, html("span", {}, min), html("span", {}, max)));
}

/** @param {string[][]} texts A cell widens for its number, then shrinks its font, then goes without. */
function cellGeometry(texts) {
  const letters = Math.max(...texts.flat().map((text) => text.length));
  const width = Math.min(CHART_WIDTH / texts[0].length, Math.max(48, 10 * LETTER_WIDTH * letters + 8));
  const height = Math.min(MOST_HEIGHT / texts.length, texts.length > 1 && width < 40 ? Math.max(width, 6) : 20);
  const fontSize = Math.min((width - 3) / (LETTER_WIDTH * letters), 10);
  return { width, height, fontSize, hasRoom: width >= 40 && height >= 12 && fontSize >= 7 };
}

/** @param {{cellTexts: string[][]}} array */
export function heatmapHasWords({ cellTexts }) {
  return cellGeometry(cellTexts).hasRoom;
}

/**
 * Zero is blank, and each sign has a hue. Cells that are not finite carry a sign too.
 * Where all are far from zero, the one nearest to it is blank, so that they still differ.
 * @param {{cells: (number|string)[][], cellTexts: string[][], cellSize: number[], index: number[], rank: number}} array
 */
export function heatmapChart({ cells, cellTexts, cellSize, index, rank }) {
  const numbers = cells.map((row) => row.map(Number));
  const finite = numbers.flat().filter(Number.isFinite);
  const [low, high] = [Math.min(...finite), Math.max(...finite)];
  const largest = Math.max(0, ...finite.map(Math.abs));
  const blank = low < high && high - low < largest / 4 ? (low > 0 ? low : high) : 0;
  const textOf = (number) => cellTexts.flat()[numbers.flat().indexOf(number)] ?? "0";
  const { width, height, fontSize, hasRoom } = cellGeometry(cellTexts);
  const span = (at, size) => (size > 1 ? `${at * size}:${(at + 1) * size}` : at);
  const cell = (number, row, column) => {
    const [x, y, isFinite, text] = [column * width, row * height, Number.isFinite(number), cellTexts[row][column]];
    const share = Math.round((hasRoom ? 45 : 100) * (Math.abs(number - blank) / (largest - Math.abs(blank)) || 0));
    const fill = isFinite ? `color-mix(in oklab, var(--ji-${number < 0 ? "forward" : "backward"}) ${share}%, var(--ji-wash))` : "var(--ji-ink)";
    const place = [...index, ...(rank > 1 ? [span(row, cellSize[0])] : []), span(column, cellSize[1])];
    const words = hasRoom ? text : !isFinite && Math.min(width, height) >= 7 && (Number.isNaN(number) ? "✕" : "∞");
    const size = { fontSize: `${hasRoom ? fontSize : Math.min(width, height, 10)}px` };
    return [
      svg("rect", { x, y, width, height, class: !isFinite && "nonfinite", style: { fill } }, svg("title", {}, `[${place.join(", ")}] ${text}`)),
      words && svg("text", { x: x + width / 2, y: y + height / 2, class: !isFinite && "nonfinite", style: size }, words),
    ];
  };
  const attributes = { viewBox: `0 0 ${CHART_WIDTH} ${height * cells.length}`, role: "img", "aria-label": "Heatmap" };
  const swatch = (style, words) => html("span", {}, html(`i.${style}`), words);
  const key = [
    !hasRoom && low < 0 && swatch("negative", low === -largest ? textOf(low) : `-${textOf(high)}`),
    !hasRoom && swatch("zero", textOf(blank)),
    !hasRoom && high > 0 && swatch("positive", high === largest ? textOf(high) : textOf(low).slice(1)),
    !hasRoom && finite.length < numbers.flat().length && swatch("nonfinite", "not finite"),
    cellSize[0] * cellSize[1] > 1 && html("span", {}, `A cell is the extreme of ${cellSize.join("×")}.`),
  ];
  return html("div.ji-heatmap", {}, svg("svg", attributes, numbers.map((row, i) => row.map((x, j) => cell(x, i, j)))), html("div.ji-quiet", {}, key));
}
