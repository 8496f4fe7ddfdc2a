/** Collectives, marked on the edges of the graph that they cross. */

import { html, svg } from "./dom.js";
import { covers, rectOf } from "./nodes.js";

/**
 * @typedef {object} CollectiveMark
 * @property {number} node The operation that needs it.
 * @property {?number} source The node that makes the array, if it moves on its way to `node`.
 * @property {string} name That array's path, if it is an argument.
 * @property {boolean} isAfter Whether it acts on what `node` gives, and not on what that reads.
 * @property {string} kind
 * @property {number} bytes
 */

/** @param {number} bytes */
function collectiveBytes(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const number = bytes / 1024 ** power;
  return `${number.toFixed(number >= 10 || Number.isInteger(number) ? 0 : 1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * @param {any} graph
 * @param {import("./canvas.js").Drawn[]} drawn
 * @param {?number} node
 */
function drawnWith(graph, drawn, node) {
  const primal = graph.primalOf.get(node);
  const side = primal === undefined ? "forward" : "backward";
  return drawn.find((x) => x.side === side && covers(x.box, primal ?? node)) ?? drawn.find((x) => covers(x.box, node));
}

/**
 * @param {any} graph
 * @param {any} item A box or a port.
 * @param {CollectiveMark} mark
 */
function isSourceOf(graph, item, { source, name }) {
  if (item?.children) return covers(item, graph.primalOf.get(source) ?? source);
  return Boolean(item?.values?.slice(1).some((/** @type {number} */ index) => graph.values[index][0] === name));
}

/**
 * The edge that a collective is on. None if it happens inside the box, or the edge is not drawn.
 * @param {any} graph
 * @param {any[]} items
 * @param {import("./canvas.js").Drawn} at
 * @param {CollectiveMark} mark
 * @param {SVGElement[]} edges
 */
function edgeOfMark(graph, items, at, mark, edges) {
  const isBackward = at.side === "backward";
  const others = edges.flatMap((edge) => {
    const ends = (edge.dataset.ends ?? "").split(" ");
    const [from, to] = isBackward ? ends.reverse() : ends;
    const [own, other] = mark.isAfter ? [from, to] : [to, from];
    const fits = ends.length === 2 && own === at.element.dataset.item && edge.classList.contains("backward") === isBackward;
    return fits ? [{ edge, item: items[Number(other)] }] : [];
  });
  if (mark.isAfter) return at.box.size === 1 && others.length === 1 ? others[0].edge : undefined;
  return others.find(({ item }) => isSourceOf(graph, item, mark))?.edge;
}

/** @param {SVGElement} place An edge or a box. */
function markPoint(place) {
  if (!place.classList.contains("edge")) {
    const { x, y, width, height } = rectOf(place);
    return { x: x + width - 8, y: y + height + 3 };
  }
  const path = /** @type {SVGPathElement} */ (place.querySelector("path"));
  const { x, y } = path.getPointAtLength(path.getTotalLength() * 0.3);
  return { x, y };
}

/**
 * @param {any} graph
 * @param {any[]} items What is drawn, in the drawing's order.
 * @param {CollectiveMark[]} marks
 * @param {import("./canvas.js").Drawn[]} drawn
 * @param {SVGElement[]} edges
 * @returns {import("./dom.js").Child} The legend.
 */
export function paintCollectives(graph, items, marks, drawn, edges) {
  /** @type {Map<SVGElement, Map<string, number>>} */
  const sums = new Map();
  for (const mark of marks) {
    const at = drawnWith(graph, drawn, mark.node);
    if (!at) continue;
    const place = edgeOfMark(graph, items, at, mark, edges) ?? at.element;
    const kinds = sums.get(place) ?? new Map();
    sums.set(place, kinds.set(mark.kind, (kinds.get(mark.kind) ?? 0) + mark.bytes));
  }
  for (const [place, kinds] of sums) {
    const { x, y } = markPoint(place);
    const words = `⇄ ${collectiveBytes([...kinds.values()].reduce((a, b) => a + b))}`;
    const title = [...kinds].map(([kind, bytes]) => `${kind} ${collectiveBytes(bytes)}`).join(", ");
    const width = words.length * 6 + 8;
    const pill = svg("rect", { x: x - width / 2, y: y - 7, width, height: 14, rx: 7 });
    const role = place.classList.contains("edge") ? "on-edge" : "in-box";
    const badge = svg("g", { class: `overlay collective ${role}` }, svg("title", {}, title), pill, svg("text", { x, y: y + 3.5 }, words));
    place.parentNode?.append(badge);
  }
  return sums.size > 0 && html("span.ji-collective-key", {}, "⇄ collectives, on each device");
}
