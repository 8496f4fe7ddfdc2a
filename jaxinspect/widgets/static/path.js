/** Signs on the graph: a finding's box and path, and where the debugger stands and breaks. */

import { svg } from "./dom.js";
import { covers, rectOf } from "./nodes.js";

/**
 * @param {import("./data.js").Graph} graph
 * @param {import("./canvas.js").Drawn[]} drawn
 * @param {?number} node
 */
function drawnFor(graph, drawn, node) {
  const on = (side, id) => drawn.find((x) => x.side === side && covers(x.box, id));
  return on("forward", node) ?? on("backward", graph.primalOf.get(node) ?? null);
}

/**
 * @param {SVGElement} element
 * @param {string} sign
 * @param {string} style
 */
function pin(element, sign, style) {
  const corner = rectOf(element);
  const [x, y] = [corner.x - 3, corner.y]; // Clear of the label in a narrow box.
  element.append(svg("g", { class: `overlay pin ${style}` }, svg("circle", { cx: x, cy: y, r: 9 }), svg("text", { x, y: y + 4 }, sign)));
}

/**
 * @param {Element} edge
 * @param {import("./canvas.js").Drawn} from
 * @param {import("./canvas.js").Drawn} to
 */
function joins(edge, from, to) {
  const [tail, head] = [from, to].map((x) => x.element.dataset.item);
  if (from.side !== to.side) return edge.dataset.ends === tail;
  const isBackward = from.side === "backward";
  return edge.classList.contains("backward") === isBackward && edge.dataset.ends === (isBackward ? `${head} ${tail}` : `${tail} ${head}`);
}

/**
 * @param {import("./canvas.js").Drawn} last
 * @param {import("./canvas.js").Drawn[]} drawn
 * @param {Element[]} edges
 * @returns {?Element} The edge from there to a port, if there is just one.
 */
function exitOf(last, drawn, edges) {
  const isBackward = last.side === "backward";
  const exits = edges.filter((edge) => {
    const ends = edge.dataset.ends.split(" ");
    const [from, to] = isBackward ? ends.reverse() : ends;
    const isToPort = to && !drawn.some((x) => x.element.dataset.item === to);
    return edge.classList.contains("backward") === isBackward && from === last.element.dataset.item && isToPort;
  });
  return exits.length === 1 ? exits[0] : null;
}

/**
 * @param {import("./data.js").Graph} graph
 * @param {import("./data.js").Finding} finding
 * @param {import("./canvas.js").Drawn[]} drawn
 * @param {Element[]} edges
 */
export function paintFinding(graph, finding, drawn, edges) {
  const origin = drawnFor(graph, drawn, finding.node);
  const stops = [...new Set(finding.path.map((node) => drawnFor(graph, drawn, node)).filter(Boolean))];
  for (const [index, stop] of stops.entries()) {
    stop.element.classList.add("on-path");
    if (stop !== origin) pin(stop.element, `${index + 1}`, "passed");
    for (const edge of index ? edges : []) if (joins(edge, stops[index - 1], stop)) edge.classList.add("on-path");
  }
  if (stops.length && finding.path.at(-1) !== finding.node) exitOf(stops.at(-1), drawn, edges)?.classList.add("on-path");
  origin?.element.classList.add("on-path");
  if (origin) pin(origin.element, "✕", "origin");
}

/**
 * @param {import("./data.js").Graph} graph
 * @param {{nodes: number[], breakpoints: {nodes: number[]}[]}} stop
 * @param {import("./canvas.js").Drawn[]} drawn
 */
export function paintStop(graph, { nodes, breakpoints }, drawn) {
  const onScreen = (ids) => new Set(ids.map((node) => drawnFor(graph, drawn, node)).filter(Boolean));
  for (const { element } of onScreen(breakpoints.flatMap((x) => x.nodes))) {
    const { x, y, height } = rectOf(element);
    element.append(svg("circle", { class: "overlay breakpoint", cx: x, cy: y + height - 2, r: 6 }));
  }
  const [next] = onScreen(nodes);
  if (next) pin(next.element, "▶", "next");
}
