/** The Compare tab: where two runs part, the error against depth, and both values of a node. */

import { heatmapChart, numberText } from "./charts.js";
import { errorChart } from "./compare-chart.js";
import { offer } from "./controls.js";
import { counted, fill, html, link, prose } from "./dom.js";
import { nodesOf } from "./nodes.js";
import { Task } from "./task.js";

/**
 * @typedef {object} PartingData
 * @property {?number} node
 * @property {string} where
 * @property {string} text
 * @property {string} message
 * @property {Record<number, number>} loopSteps
 * @property {string[][]} operands
 * @property {string[][]} lines
 */

/**
 * @typedef {object} ComparisonData
 * @property {?number} trace
 * @property {string} verdict
 * @property {string} extent
 * @property {string} against
 * @property {number} tolerance
 * @property {?PartingData} first
 * @property {import("./compare-chart.js").ErrorPoint[]} points
 * @property {[name: string, error: string, differs: boolean, node: ?number][]} results
 * @property {number} omitted
 * @property {string[]} notes
 */

/**
 * @param {import("./store.js").Store} store
 * @param {ComparisonData} comparison
 */
function colourByError(store, { trace, against, points, first }) {
  if (trace === null) return;
  const nodes = Object.fromEntries(points.map(([node, error]) => [node, Number(error)]));
  const marks = Object.fromEntries(points.filter((point) => Number(point[1]) === Infinity).map((point) => [point[0], "inf"]));
  if (first && first.node !== null) marks[first.node] = "the parting";
  const legend = `Relative error against ${against.replaceAll("`", "")}. A box has its largest.`;
  store.addColouring(trace, { name: "error", legend, nodes, marks, flagLegend: "⚠ they part, or only one is finite", combine: "max", isLog: true, format: numberText });
}

/**
 * @param {ComparisonData} comparison
 * @param {PartingData} first
 * @param {(node: number) => void} select
 */
function partingCard({ against }, { node, where, text, message, operands, lines }, select) {
  const row = (/** @type {string} */ tag, /** @type {string[]} */ cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  const heading = ["Operand", "Here", against.replaceAll("`", "")];
  return html(
    "section.ji-parting",
    {},
    where && html("div", {}, html("b", {}, "They part at "), node === null ? where : link(where, () => select(node))),
    text && html("pre", {}, text),
    html("p", {}, prose(message)),
    operands.length > 0 && html("table", {}, row("th", heading), operands.map((cells) => row("td", cells))),
    lines.map(([place, line]) => html("div.ji-parting-line", {}, html("span.ji-quiet", {}, place), html("code", {}, line))),
  );
}

/**
 * @param {ComparisonData} comparison
 * @param {(node: number) => void} select
 */
function comparedResults({ results, omitted }, select) {
  const rows = results.map(([name, error, differs, node]) =>
    html("tr", { class: differs && "differs" }, html("td", {}, node === null ? name : link(name, () => select(node))), html("td", {}, error), html("td", {}, differs ? "✕ differs" : "✓ agrees")),
  );
  const heading = html("tr", {}, ["Array", "Relative error", ""].map((words) => html("th", {}, words)));
  return html("section.ji-compared-results", {}, html("table", {}, heading, rows), omitted > 0 && html("p.ji-quiet", {}, `And ${counted(omitted, "more array")}.`));
}

/**
 * @param {import("./store.js").Store} store
 * @param {ComparisonData} comparison
 * @returns {{element: HTMLElement, show: (node: ?number) => Promise<void>}}
 */
function bothValues(store, { against, points }) {
  const [task, title, body] = [new Task(store), html("b"), html("div")];
  const names = ["Here", against.replaceAll("`", ""), "Difference"];
  const element = html("section.ji-both-values", {}, title, task.element, body);
  const column = (/** @type {Parameters<typeof heatmapChart>[0] & {elements: ?string, size: number}} */ array, /** @type {number} */ index) =>
    html("div.ji-value", {}, html("span.ji-quiet", {}, names[index], array.index.length > 0 && ` [${array.index.join(", ")}]`), array.size > 1 ? heatmapChart(array) : html("div", {}, html("code", {}, array.elements)));
  let asked = "";
  const show = async (/** @type {?number} */ node) => {
    const params = { node, steps: store.steps };
    element.hidden = node === null;
    if (node === null || asked === JSON.stringify(params)) return;
    asked = JSON.stringify(params);
    const point = points.find((x) => x[0] === node);
    title.textContent = point?.[3] ?? "The selected operation";
    if (!store.report.hasComparedValues) {
      fill(body, html("p.ji-quiet", {}, point && `Relative error about ${numberText(point[1])}. `, "To see both arrays, display the comparison in the notebook that made it."));
      return;
    }
    fill(body);
    const answer = await task.run("compared", params);
    if (answer) fill(body, html("p.ji-quiet", {}, answer.error), html("div.ji-three", {}, answer.arrays.map(column)));
  };
  return { element, show };
}

/**
 * @param {import("./store.js").Store} store
 * @param {ComparisonData} comparison
 * @returns {{children: import("./dom.js").Child, update: () => void, toGraph: () => void}}
 */
function comparisonView(store, comparison) {
  const { first, points, notes, extent } = comparison;
  const trace = store.report.traces.find((/** @type {{id: number}} */ x) => x.id === comparison.trace);
  let [chosen, item] = [first?.node ?? null, store.item];
  const select = async (/** @type {number} */ node, tab = "Compare") => {
    if (trace) await store.revealNode(trace, node, tab);
    [chosen, item] = [node, store.item];
    store.set({});
  };
  const [chart, values] = [errorChart(comparison, select), bothValues(store, comparison)];
  const update = () => {
    if (store.item !== item && store.item && store.graph && store.trace === trace) {
      const inside = new Set(nodesOf(store.graph, store.item, store.side));
      if (!inside.has(chosen ?? -1)) chosen = points.findLast((point) => inside.has(point[0]))?.[0] ?? chosen;
    }
    item = store.item;
    chart.show(chosen);
    values.show(chosen);
  };
  const toGraph = () => {
    colourByError(store, comparison);
    if (chosen !== null) select(chosen, "Graph");
    else store.selectTrace(trace ?? store.trace, { tab: "Graph" });
  };
  // The panel is drawing this tab just now, so the store is changed once it is done.
  queueMicrotask(() => {
    colourByError(store, comparison);
    if (chosen !== null) select(chosen);
  });
  if (first && trace) store.stepsByTrace.set(trace.id, first.loopSteps);
  const children = [
    first ? partingCard(comparison, first, select) : html("p", {}, extent),
    notes.filter((note) => note !== first?.message).map((note) => html("p.ji-run-note", {}, prose(note))),
    points.length > 0 && chart.element,
    values.element,
    comparedResults(comparison, select),
  ];
  return { children, update, toGraph };
}

/**
 * @param {import("./store.js").Store} store
 * @returns {{element: HTMLElement, update: () => void}}
 */
export function compareTab(store) {
  /** @type {ComparisonData[]} */
  const comparisons = store.report.comparisons;
  const [toolbar, scroller] = [html("div.ji-toolbar"), html("div.ji-compare")];
  const picker = /** @type {HTMLSelectElement} */ (html("select", { "aria-label": "Comparison", onchange: () => show(picker.selectedIndex) }));
  const options = comparisons.map((x, value) => html("option", { value }, x.verdict.replaceAll("`", "")));
  /** @type {ReturnType<typeof comparisonView>} */
  let view;
  const show = (/** @type {number} */ index) => {
    view = comparisonView(store, comparisons[index]);
    const heading = comparisons.length > 1 ? offer(picker, options, index) : html("b", {}, prose(comparisons[index].verdict));
    fill(toolbar, heading, link("Show on the graph", view.toGraph));
    fill(scroller, view.children);
  };
  show(comparisons.length - 1);
  return { element: html("div.ji-table.ji-compare-tab", {}, toolbar, scroller), update: () => view.update() };
}
