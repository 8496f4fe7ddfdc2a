/** The Memory tab: what a compiled function needs on one device, how to lower that, and what stays alive between calls. */

import { offer } from "./controls.js";
import { button, fill, html, link, prose } from "./dom.js";
import { aliveChart, byteText, scheduleChart } from "./memory-chart.js";
import { PEAK_VIEWS, adviceTable, aliveTable, peakTable } from "./memory-tables.js";
import { Task } from "./task.js";

/** @typedef {import("./store.js").Store} Store */
/** @typedef {import("./memory-chart.js").MemoryReport} MemoryReport */

const BUDGET_UNITS = /** @type {Record<string, number>} */ ({ GiB: 2 ** 30, MiB: 2 ** 20 });

/**
 * @param {Store} store
 * @param {MemoryReport} report
 */
function colourByBytes(store, { trace, backend, byNode }) {
  const legend = `Bytes alive at the peak on one ${backend} device, by where they were made.`;
  if (trace !== null) store.addColouring(trace, { name: "memory", legend, nodes: byNode, combine: "sum", format: byteText });
}

/**
 * @param {Store} store
 * @param {MemoryReport} report
 * @param {?number} budget
 * @returns {import("./dom.js").Child}
 */
function peakView(store, report, budget) {
  const trace = store.report.traces.find((x) => x.id === report.trace);
  const select = async (/** @type {?number} */ node, path = "") => {
    if (trace && node !== null) return store.revealNode(trace, node, "Memory");
    if (trace && trace !== store.trace) await store.selectTrace(trace);
    const { boxes = [] } = /** @type {{boxes?: import("./data.js").Box[]}} */ (store.graph ?? {});
    const layer = path && boxes.find((x) => x.path === path);
    if (layer) store.reveal(layer, "forward", "Memory");
    else store.selectItem(null);
  };
  const table = html("div");
  const show = (/** @type {string} */ view) => {
    fill(table, peakTable(report, view, select));
    for (const choice of choices) choice.setAttribute("aria-pressed", String(choice.textContent === view));
  };
  const choices = PEAK_VIEWS.filter((x) => x !== "Layers" || report.layers.length).map((view) => button(view, view, () => show(view)));
  const showOnGraph = () => {
    colourByBytes(store, report);
    store.selectTrace(trace ?? null, { tab: "Graph" });
  };
  const hasNodes = trace && Object.keys(report.byNode).length > 0;
  show("Lines");
  return [
    html("h3", {}, report.heading),
    report.notes.map((note) => html("p.ji-run-note", {}, note)),
    scheduleChart(report, budget),
    report.verdict ? html("p.ji-run-note", {}, report.verdict) : null,
    report.advice.length > 0 && adviceTable(report, budget, select),
    html("div.ji-views", {}, html("div", {}, choices), hasNodes && link("Show on the graph", showOnGraph)),
    table,
  ];
}

/**
 * @param {() => void} advise
 * @returns {{element: HTMLElement, bytes: () => ?number}}
 */
function budgetPicker(advise) {
  const onkeydown = (/** @type {KeyboardEvent} */ event) => event.key === "Enter" && advise();
  const input = /** @type {HTMLInputElement} */ (html("input", { type: "number", min: 0, step: "any", placeholder: "budget", "aria-label": "Budget", onkeydown }));
  const unit = /** @type {HTMLSelectElement} */ (html("select", { "aria-label": "Unit of the budget" }, Object.keys(BUDGET_UNITS).map((x) => html("option", {}, x))));
  const start = button("Advise", "Compile the likely changes", advise);
  return { element: html("span.ji-budget", {}, input, unit, start), bytes: () => (input.valueAsNumber > 0 ? input.valueAsNumber * BUDGET_UNITS[unit.value] : null) };
}

/**
 * @param {Store} store
 * @returns {{element: HTMLElement, update: () => void}}
 */
export function memoryTab(store) {
  const { reports, alive, compilable } = store.report.memory;
  /** @type {Map<?number, {report: MemoryReport, budget: ?number}>} */
  const known = new Map(reports.map((/** @type {MemoryReport} */ report) => [report.trace, { report, budget: null }]));
  const traces = store.report.traces.filter((x) => known.has(x.id) || (store.canReplay && compilable.includes(x.id)));
  const task = new Task(store);
  let [chosen] = traces;

  const measure = async (/** @type {{budget?: ?number}} */ wanted) => {
    const report = await task.run("memory", { trace: chosen.id, call: store.callOf(chosen), ...wanted });
    if (!report) return;
    known.set(report.trace, { report, budget: wanted.budget ?? null });
    colourByBytes(store, report);
  };
  const picker = /** @type {HTMLSelectElement} */ (html("select", { "aria-label": "Function", onchange: () => store.selectTrace(traces[picker.selectedIndex]) }));
  const isNamesake = (/** @type {import("./data.js").Trace} */ trace) => traces.filter((x) => x.name === trace.name).length > 1;
  const nameOf = (/** @type {import("./data.js").Trace} */ x) => (store.report.isProgram ? `${x.name}, ${x.kind}` : x.name + (isNamesake(x) ? `, trace ${x.id}` : ""));
  const options = traces.map((x, value) => html("option", { value }, nameOf(x)));
  const start = button("Measure memory", "Measure memory", () => measure({}));
  const budget = budgetPicker(() => measure({ budget: budget.bytes() }));
  const invitation = html("p.ji-empty", {}, prose("`Measure memory` compiles the function, and runs nothing. It shows the peak on one device, and the lines that fill it."));
  const between = alive && html("section.ji-alive", {}, html("h3", {}, alive.heading), aliveChart(alive), aliveTable(alive));
  const [toolbar, peak] = [html("div.ji-toolbar"), html("section")];
  /** @type {unknown} */
  let drawn = null;

  const update = () => {
    for (let trace = store.trace; trace; trace = trace.parent) chosen = traces.includes(trace) ? trace : chosen;
    const shown = known.get(chosen?.id);
    const canCompile = store.canReplay && compilable.includes(chosen?.id);
    fill(toolbar, traces.length > 1 && offer(picker, options, traces.indexOf(chosen)), canCompile && [start, shown && budget.element]);
    toolbar.hidden = !toolbar.children.length;
    if (shown !== drawn) fill(peak, shown ? peakView(store, shown.report, shown.budget) : canCompile && invitation);
    drawn = shown;
    const line = store.item?.at?.label;
    for (const row of peak.querySelectorAll("tr[data-at]")) row.classList.toggle("related", row.getAttribute("data-at") === line && row.ariaSelected !== "true");
  };
  return { element: html("div.ji-table.ji-memory-tab", {}, toolbar, task.element, html("div.ji-memory", {}, peak, between)), update };
}
