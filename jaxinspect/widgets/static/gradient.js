/** The backward side of a box: its equations, and what it saves for them. */

import { jaxprView, section } from "./details-parts.js";
import { counted, html, link } from "./dom.js";
import { covers, nodesOf } from "./nodes.js";
import { tensorList } from "./tensor.js";

const MOST_LINES = 8;
const MOST_ARRAYS = 6;

/** @param {number} bytes */
function sizeText(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const size = bytes / 1024 ** power;
  return `${size >= 10 || Number.isInteger(size) ? size.toFixed(0) : size.toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * @param {import("./store.js").Store} store
 * @param {import("./data.js").Box} box
 */
export function savedSection(store, box) {
  const { graph } = store;
  const saved = graph.residuals.filter(([node]) => covers(box, node)).sort((a, b) => b[1] - a[1]);
  if (!saved.length) return null;
  const total = (residuals) => residuals.reduce((sum, [, bytes]) => sum + bytes, 0);
  const lines = [...Map.groupBy(saved, ([, , place]) => graph.places[place]?.label ?? "no line").entries()];
  lines.sort((a, b) => total(b[1]) - total(a[1]));
  const row = ([label, residuals]) => {
    const maker = graph.boxes.findLast((x) => x.op && x.first === residuals[0][0]);
    const share = html("span.ji-share", { style: { width: `${(100 * total(residuals)) / (total(lines[0][1]) || 1)}%` } });
    return html("div.ji-saved", {}, link(label, () => store.reveal(maker)), html("span", {}, share), sizeText(total(residuals)));
  };
  const arrays = graph.tensors([saved.length, ...saved.slice(0, MOST_ARRAYS).map((residual) => residual[3])]);
  const more = lines.length > MOST_LINES && html("p.ji-quiet", {}, `and ${counted(lines.length - MOST_LINES, "more line")}`);
  return section("Saved for the backward pass", [
    html("p", {}, `${sizeText(total(saved))} computed, in ${counted(saved.length, "array")}`),
    graph.residualScope.map((text) => html("p.ji-quiet", {}, text)),
    lines.length > 1 ? [lines.slice(0, MOST_LINES).map(row), more] : tensorList(arrays),
  ]);
}

/**
 * @param {import("./store.js").Store} store
 * @param {import("./data.js").Box} box
 */
export function backwardSection({ graph, opened }, box) {
  const nodes = nodesOf(graph, box, "backward");
  if (!nodes.length) {
    const why = "It has no backward equation. A gradient passes through it unchanged, or, if it is dimmed, not at all.";
    return opened.view.isMirrored && section("Backward", html("p.ji-quiet", {}, why));
  }
  const recomputed = new Set(graph.recomputed);
  const noteOf = (node) => (recomputed.has(node) ? "↻ recomputed" : node in graph.sums && `Σ over the uses of ${graph.sums[node]}`);
  const facts = [
    counted(nodes.length, "equation"),
    ...[
      [nodes.filter((node) => recomputed.has(node)).length, "recomputed"],
      [nodes.filter((node) => node in graph.sums).length, "summing a fan-out"],
    ].flatMap(([count, what]) => (count ? [`${count} ${what}`] : [])),
  ];
  const caveat = graph.inferred > 0 && `In this graph, ${graph.inferred} of ${graph.backward.length} pairs are inferred from lines and types.`;
  return section("Backward", [html("p", {}, facts.join(", ")), jaxprView(graph, nodes, nodes.length, noteOf), caveat && html("p.ji-quiet", {}, caveat)]);
}
