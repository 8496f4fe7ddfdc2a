/** The History tab: a function's scalar results at every step, its findings among them, and its layers. */

import { offer } from "./controls.js";
import { button, counted, fill, html, link, prose } from "./dom.js";
import { SEVERITY_SIGNS } from "./findings-tab.js";
import { curveChart, shareOfStep } from "./history-curve.js";
import { layerHeatmap } from "./history-layers.js";
import { boxOfNode, inUsersTerms } from "./nodes.js";
import { Task } from "./task.js";

/** @typedef {import("./store.js").Store} Store */
/** @typedef {import("./history-curve.js").History} History */
/** @typedef {import("./history-layers.js").Layer} Layer */
/** @typedef {{element: HTMLElement, show: (step: number) => void}} HistoryPart */

/** @type {import("./history-layers.js").Quantity[]} */
const QUANTITIES = ["activation", "gradient", "update"];
const MOST_MARKS = 8;

/**
 * @param {Store} store
 * @param {{trace: number, layers: Layer[]}} answer The kernel's. A step that is measured again replaces its rows.
 */
export function addLayers(store, { trace, layers }) {
  const history = store.report.histories.find((/** @type {History} */ x) => x.trace === trace);
  const steps = new Set(layers.map((x) => x.step));
  history.layers = [...history.layers.filter((/** @type {Layer} */ x) => !steps.has(x.step)), ...layers];
  store.set({});
}

/**
 * Chooses a step, and selects the box of a layer or else of a node.
 * @param {Store} store
 * @param {History} history
 * @param {number} step
 * @param {{node?: ?number, path?: string, side?: string, tab: string}} target
 */
async function visitStep(store, history, step, { node = null, path, side, tab }) {
  const trace = isShown(store, history) ? store.trace : store.report.traces.find((x) => x.id === history.trace);
  await store.chooseCall(trace, step);
  const { graph } = store;
  const boxes = /** @type {{boxes?: import("./data.js").Box[]}} */ (graph ?? {}).boxes;
  const layer = path && boxes?.find((x) => x.path === path);
  const found = graph && node !== null ? boxOfNode(graph, node) : null;
  const box = layer || (found && inUsersTerms(found[0]));
  if (!box) return store.set({ tab });
  store.reveal(box, side && store.viewOf(box).view.isMirrored ? side : (found?.[1] ?? "forward"), tab);
}

/**
 * @param {Store} store
 * @param {History} history
 * @param {?import("./data.js").Trace} [trace]
 * @returns {boolean} Whether the trace, by default the selected one, is of this history's function.
 */
function isShown(store, history, trace = store.trace) {
  const { series } = store.report;
  return Boolean(trace) && (trace?.id === history.trace || series[trace?.id ?? -1]?.id === (series[history.trace]?.id ?? NaN));
}

/**
 * @param {Store} store
 * @param {History} history
 * @returns {HistoryPart}
 */
function curvesPart(store, history) {
  const charts = history.curves.map((curve) => curveChart(history, curve, (step, opensGraph) => visitStep(store, history, step, { node: curve.node, tab: opensGraph ? "Graph" : "History" })));
  const [signs, list] = [html("div.ji-finding-signs", { "aria-hidden": "true" }), html("div.ji-step-findings")];
  const ticks = [...new Set([0, 0.25, 0.5, 0.75, 1].map((share) => Math.min(Math.round(share * history.count), history.count - 1)))];
  const placed = (/** @type {number} */ step, /** @type {string} */ words, style = "") => html("span", { class: style, style: { left: `${100 * shareOfStep(history, step)}%` } }, words);
  const axis = html("div.ji-step-axis.ji-quiet", {}, ticks.map((step) => placed(step, step.toLocaleString("en"))));
  const more = history.omitted > 0 && html("p.ji-quiet", {}, `${counted(history.omitted, "more result")} can be read with history() in Python.`);
  /** @type {import("./data.js").Finding[]} */
  let marked = [];
  /** @type {object | undefined} */
  let listed;
  const show = (/** @type {number} */ step) => {
    const { diagnosis } = store.report;
    if (listed !== diagnosis) {
      listed = diagnosis;
      marked = diagnosis.findings.filter((/** @type {import("./data.js").Finding} */ x) => x.step !== null && isShown(store, history, x.trace)).slice(0, MOST_MARKS);
      const signOf = (/** @type {{severity: string}} */ x) => /** @type {Record<string, string>} */ (SEVERITY_SIGNS)[x.severity];
      fill(signs, marked.map((x) => placed(x.step, signOf(x), x.severity)));
      fill(list, marked.map((x) => html("div", {}, html("span", { class: x.severity }, signOf(x)), link([`Step ${x.step.toLocaleString("en")}: `, prose(x.title)], () => store.selectFinding(x)))));
    }
    for (const chart of charts) chart.show(step, marked.map((x) => x.step));
  };
  return { element: html("div", {}, list, html("div.ji-step-ruler", {}, axis, signs), charts.map((x) => x.element), more), show };
}

/**
 * @param {Store} store
 * @param {History} history
 * @returns {HistoryPart}
 */
function layersPart(store, history) {
  const task = new Task(store);
  let [quantity, current] = [QUANTITIES[1], 0];
  const measure = async (/** @type {?number[]} */ calls) => {
    const answer = await task.run("layers", { trace: history.trace, calls });
    if (answer) addLayers(store, answer);
  };
  const start = button("Measure", "Measure the layers", () => measure(null));
  const add = button("Add this step", "Measure the layers at the chosen step", () => measure([current]));
  const hint = html("span.ji-quiet", {}, "Replays steps from across the run, for the size of each layer's activation, gradient and update.");
  const pick = (/** @type {typeof quantity} */ name) => {
    quantity = name;
    show(current);
  };
  const choices = QUANTITIES.map((name) => button(name, `Show each layer's ${name}`, () => pick(name)));
  const [bar, body] = [html("div.ji-layers-bar"), html("div")];
  const [title, element] = [html("b", {}, "Layers"), html("section.ji-history-layers", {}, bar, task.element, body)];
  const choose = (/** @type {Layer} */ layer) => visitStep(store, history, layer.step, { ...layer, side: quantity === "activation" ? "forward" : "backward", tab: "Graph" });
  /** @type {(HistoryPart & {layers: Layer[], quantity: string}) | undefined} */
  let heatmap;
  const show = (/** @type {number} */ step) => {
    const { layers } = history;
    current = step;
    element.hidden = !layers.length && !store.canReplay;
    choices.forEach((choice, index) => choice.setAttribute("aria-pressed", String(QUANTITIES[index] === quantity)));
    add.hidden = !store.canReplay || layers.some((x) => x.step === step);
    fill(bar, title, layers.length ? [choices, add] : [start, hint]);
    if (!layers.length) return;
    if (heatmap?.layers !== layers || heatmap.quantity !== quantity) heatmap = { ...layerHeatmap(layers, quantity, choose), layers, quantity };
    fill(body, heatmap.element);
    heatmap.show(step);
  };
  return { element, show };
}

/**
 * @param {Store} store
 * @returns {{element: HTMLElement, update: () => void}}
 */
export function historyTab(store) {
  /** @type {History[]} */
  const histories = store.report.histories;
  const traceOf = (/** @type {History} */ history) => store.report.traces.find((x) => x.id === history.trace) ?? null;
  const picker = /** @type {HTMLSelectElement} */ (html("select", { "aria-label": "Function", onchange: () => store.selectTrace(traceOf(histories[picker.selectedIndex])) }));
  const options = histories.map((x, value) => html("option", { value }, `${x.name}, ${counted(x.count, "step")}`));
  const toGraph = link("Show this step in the graph", () => visitStep(store, shown, stepOf(shown), { tab: "Graph" }));
  const [title, toolbar, scroller] = [html("b"), html("div.ji-toolbar"), html("div.ji-history")];
  const stepOf = (/** @type {History} */ history) => store.callOf(isShown(store, history) ? store.trace : traceOf(history)) ?? history.count - 1;
  /** @type {Map<History, HistoryPart[]>} */
  const built = new Map();
  let shown = histories[0];

  const update = () => {
    shown = histories.find((x) => isShown(store, x)) ?? shown;
    const index = histories.indexOf(shown);
    const parts = built.get(shown) ?? [curvesPart(store, shown), layersPart(store, shown)];
    built.set(shown, parts);
    fill(toolbar, histories.length > 1 ? offer(picker, options, index) : fill(title, options[0].textContent), toGraph);
    fill(scroller, parts.map((x) => x.element));
    for (const part of parts) part.show(stepOf(shown));
  };
  return { element: html("div.ji-table.ji-history-tab", {}, toolbar, scroller), update };
}
