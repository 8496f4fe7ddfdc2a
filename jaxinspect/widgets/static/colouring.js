/** Colours the boxes on screen by a number for each node, such as its time or its magnitude. */

import { html, svg } from "./dom.js";
import { nodesOf, rectOf } from "./nodes.js";

/**
 * @typedef {object} Colouring
 * @property {string} name Its name under "Colour by".
 * @property {string} legend What the numbers are.
 * @property {Record<number, ?number>} nodes For a sum, a node's number leaves out the nodes inside it.
 * @property {"sum" | "max" | "last"} combine How a box gets its number from its nodes'.
 * @property {(number: number) => string} format
 * @property {?number} [call] The one call that it holds for, if not for all.
 * @property {boolean} [isLog]
 * @property {Record<number, number>} [order] Which node is the last.
 * @property {Record<number, string>} [marks] Words that flag a node, and each box around it.
 * @property {string} [flagLegend] What a flag means.
 */

const COMBINE = { sum: (a, b) => a + b, max: (a, b) => Math.max(a, b), last: (_, b) => b };
const INSET = 2;

/**
 * @param {Colouring} colouring
 * @param {number[]} nodes
 * @returns {{number: ?number, mark: ?string}}
 */
function reading({ nodes: numbers, marks = {}, order, combine }, nodes) {
  const measured = nodes.filter((node) => node in numbers);
  const known = (order ? measured.sort((a, b) => order[a] - order[b]) : measured).map((node) => numbers[node]);
  const flags = nodes.map((node) => marks[node]).filter(Boolean);
  return { number: known.length ? known.reduce(COMBINE[combine]) : null, mark: flags.find((x) => x === "NaN") ?? flags[0] ?? null };
}

/**
 * @param {number[]} numbers Those on screen.
 * @param {boolean} isLog
 * @returns {{low: number, high: number, shade: (number: number) => string}}
 */
function colourScale(numbers, isLog) {
  const usable = numbers.filter((x) => Number.isFinite(x) && x > 0);
  const [least, most] = usable.length ? [Math.min(...usable), Math.max(...usable)] : [1, 1];
  // Whole decades, and at least four, so that ordinary differences stay quiet.
  const [bottom, top] = [Math.floor(Math.log10(least)), Math.ceil(Math.log10(most))];
  const spare = Math.max(4 - (top - bottom), 0) / 2;
  const [low, high] = isLog ? [10 ** (bottom - Math.ceil(spare)), 10 ** (top + Math.floor(spare))] : [0, most];
  const share = (x) => (isLog ? Math.log(x / low) / Math.log(high / low) : x / high);
  const shade = (x) => `color-mix(in oklab, var(--ji-hot) ${Math.round(100 * Math.min(Math.max(share(x) || 0, 0), 1))}%, var(--ji-cold))`;
  return { low, high, shade };
}

/**
 * Shades each drawn box and writes its number on it. A repeat gets a cell for each instance.
 * @param {import("./data.js").Graph} graph
 * @param {Colouring} colouring
 * @param {import("./canvas.js").Drawn[]} drawn
 * @returns {import("./dom.js").Child} The legend.
 */
export function paintColouring(graph, colouring, drawn) {
  // A gradient's sum over several uses is not the value of the one box that it is paired with.
  const isSharedSum = (box, side, node) => colouring.combine === "last" && side === "backward" && graph.sumsUpTo[node] >= box.first + box.size;
  const read = (box, side) => reading(colouring, nodesOf(graph, box, side).filter((node) => !isSharedSum(box, side, node)));
  const rows = drawn.map(({ element, box, side }) => {
    const instances = (box.twin ?? box).kind === "repeat" ? (box.twin ?? box).children : [];
    return { element, ...read(box, side), cells: instances.map((x) => read(x, box.twin ? "backward" : side)) };
  });
  const { low, high, shade } = colourScale(rows.flatMap((row) => [row, ...row.cells].map((x) => x.number)), colouring.isLog);
  const words = ({ number, mark }) => {
    if (number === null || !Number.isFinite(number)) return mark ?? "";
    return colouring.format(number) + (mark ? `, has ${mark}` : "");
  };
  const paint = ({ number, mark }) => (mark && !Number.isFinite(number) ? "var(--ji-error-fill)" : number === null ? "var(--ji-paper)" : shade(number));
  for (const row of rows) {
    const { x, y, width, height } = rectOf(row.element);
    const step = (width - 2 * INSET) / row.cells.length;
    const cells = row.cells.map((cell, index) => {
      const place = { x: x + INSET + index * step, y: y + INSET, width: step, height: height - 2 * INSET };
      return svg("rect", { class: "cell", ...place, style: { fill: paint(cell) } }, svg("title", {}, `#${index}: ${words(cell)}`));
    });
    const isRange = colouring.combine === "last" && cells.length > 0 && !row.mark;
    const text = (row.mark ? "⚠ " : "") + (isRange ? `${words(row.cells[0])} … ${words(row.cells.at(-1))}` : words(row));
    // It takes the place of the caption, or else of the type on the edge above.
    const caption = row.element.querySelector(".caption");
    const place = caption ? { x: caption.getAttribute("x"), y: caption.getAttribute("y") } : { x: x + width / 2 + 7, y: y - 4, "data-beside": "" };
    const shape = row.element.querySelector(".shape:not(.stack)");
    shape.style.fill = paint(row);
    shape.after(svg("g", { class: "overlay" }, cells));
    row.element.classList.toggle("flagged", Boolean(row.mark));
    if (text) row.element.append(svg("text", { class: "overlay reading", ...place }, text));
  }
  const ramp = html("span.ji-ramp", {}, colouring.format(low), html("span"), colouring.format(high));
  return [ramp, html("span.ji-quiet", {}, colouring.legend), rows.some((row) => row.mark) && html("span.ji-flag", {}, colouring.flagLegend ?? "⚠ not finite")];
}

