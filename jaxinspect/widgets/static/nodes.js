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
  const primal = graph.primals[graph.backward.indexOf(node)] ?? node;
  const box = graph.boxes.findLast((x) => covers(x, primal));
  return box?.parent ? [box, primal === node ? "forward" : "backward"] : null;
}
