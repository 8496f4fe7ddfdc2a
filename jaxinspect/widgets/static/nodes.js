/** From nodes to the boxes that draw them, and back. */

/**
 * @param {import("./data.js").Box} box
 * @param {?number} node
 */
export function covers(box, node) {
  return node !== null && node >= box.first && node < box.first + box.size;
}

/**
 * @param {import("./data.js").Graph} graph
 * @param {import("./data.js").Box} box
 * @param {string} [side]
 * @returns {number[]} Its own nodes or, on the backward side, those that come from them.
 */
export function nodesOf(graph, box, side = "forward") {
  if (side === "backward") return graph.backward.filter((_, index) => covers(box, graph.primals[index]));
  return Array.from({ length: box.size }, (_, index) => box.first + index);
}

/**
 * @param {import("./data.js").Graph} graph
 * @param {number} node
 * @returns {?[import("./data.js").Box, string]} The smallest box that draws it, and on which side.
 */
export function boxOfNode(graph, node) {
  const primal = graph.primalOf.get(node) ?? node;
  const box = graph.boxes.findLast((x) => covers(x, primal));
  return box?.parent ? [box, primal === node ? "forward" : "backward"] : null;
}

/**
 * @param {import("./data.js").Box} box
 * @returns {import("./data.js").Box} The call into JAX that it is a mere part of, such as `where`, else itself.
 */
export function inUsersTerms(box) {
  const { parent } = box;
  const isPart = parent?.parent && ["operation", "equation"].includes(parent.kind) && parent.at === box.at;
  return isPart && !["scan", "while", "cond"].includes(parent.op) ? inUsersTerms(parent) : box;
}

/** @param {SVGElement} element A drawn box. */
export function rectOf(element) {
  const shape = element.querySelector(".shape:not(.stack)");
  return Object.fromEntries(["x", "y", "width", "height"].map((name) => [name, Number(shape.getAttribute(name))]));
}
