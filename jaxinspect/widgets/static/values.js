/** The real value of the selection, and the magnitude of everything. */

import { heatmapChart, heatmapHasWords, histogramChart, numberText } from "./charts.js";
import { IndexInput, offer } from "./controls.js";
import { button, fill, html, prose } from "./dom.js";
import { nodesOf } from "./nodes.js";
import { SeriesView } from "./series.js";
import { Task } from "./task.js";

/** @param {Record<string, any>} array */
function arrayFigures({ figureTexts, counts, dtype, size }) {
  const figure = (name, text, isAlarming) => html("div", { class: isAlarming && "ji-flag" }, html("span.ji-quiet", {}, name), html("b", {}, text));
  const caveat = dtype.startsWith("complex") ? "Of the absolute values." : dtype.startsWith("key") ? "Of the keys' data." : dtype === "bool" && "True is 1.";
  const numbers = Object.entries(figureTexts).map(([name, text]) => figure(name, text));
  const tallies = Object.entries(counts).map(([name, count]) => figure(name, count.toLocaleString("en"), count > 0 && name !== "zero"));
  return size > 1 && [html("div.ji-figures", {}, numbers, tallies), caveat && html("p.ji-quiet", {}, caveat)];
}

/** It outlives each redrawing of the details, so that its controls keep the focus. */
export class ValueView {
  /** @param {import("./store.js").Store} store */
  constructor(store) {
    this.store = store;
    this.task = new Task(store);
    this.body = html("div");
    this.series = new SeriesView(store);
    const hint = html("span.ji-quiet", {}, " Replays the call, without its side effects.");
    this.invitation = [button("Show values", "Show values", () => store.set({ showsValues: true })), hint];
    this.arrays = html("select", { "aria-label": "Array", onchange: () => this.choose({ choice: this.arrays.selectedIndex }) });
    /** @type {Record<string, IndexInput>} One for each loop and each axis. */
    this.inputs = {};
    this.element = html("section.ji-value", {}, html("h4", {}, "Value"), this.body, this.task.element);
    /** What was last asked for, as text. */
    this.subject = this.asked = null;
    this.options = {};
  }

  /** @returns {?object} The nodes or values that are selected. */
  get selection() {
    const { focus, item, side, graph, stop, finding, trace } = this.store;
    if (!graph) return null;
    if (focus === "stop") return stop.nodes.length ? { nodes: stop.nodes } : null;
    if (focus === "finding") return finding.trace === trace && finding.node !== null ? { nodes: [finding.node] } : null;
    if (focus !== "item") return null;
    if (item.values) return { [side === "forward" ? "values" : "gradientsOf"]: item.values.slice(1) };
    const nodes = nodesOf(graph, item, side);
    return nodes.length ? { nodes, last: item.first + item.size - 1 } : null;
  }

  /** @returns {?HTMLElement} */
  update() {
    const { store } = this;
    const selection = store.canReplay && this.selection;
    if (!selection) return null;
    if (!store.showsValues) {
      fill(this.body, this.invitation);
      return this.element;
    }
    const subject = JSON.stringify([store.trace.id, selection]);
    if (subject !== this.subject) {
      [this.subject, this.options] = [subject, {}];
      fill(this.body);
    }
    if (store.call !== this.call) fill(this.body); // A replay can take long, and these are another step's numbers.
    this.call = store.call;
    this.fetch({ trace: store.trace.id, call: store.call, steps: store.steps, ...selection, ...this.options });
    return this.element;
  }

  /** @param {object} params */
  async fetch(params) {
    if (JSON.stringify(params) === this.asked) return;
    this.asked = JSON.stringify(params);
    const array = await this.task.run("value", params);
    if (array) fill(this.body, this.controls(array), array.why ? html("p.ji-why", {}, prose(array.why)) : [this.pictures(array), this.loops(array, params)]);
    else if (this.task.wasCancelled) {
      this.subject = this.asked = null;
      this.store.set({ showsValues: false });
    }
  }

  /** @param {string} key */
  input(key) {
    return (this.inputs[key] ??= new IndexInput());
  }

  /** @param {object} options */
  choose(options) {
    this.options = options;
    this.update();
  }

  /** @param {Record<string, any>} array */
  controls({ choices, loops, call }) {
    const options = choices.map((text, index) => html("option", { value: index }, text));
    return [
      choices.length > 1 ? offer(this.arrays, options, this.options.choice ?? 0) : html("code", {}, choices[0]),
      this.store.series && html("p.ji-quiet", {}, `At step ${call.toLocaleString("en")}, where the first is 0`),
      loops.map(({ node, name, step, count }) => this.input(`loop ${node}`).show(`${name} step`, step, count, (x) => this.store.setSteps({ [node]: x }))),
    ];
  }

  /**
   * @param {Record<string, any>} array
   * @param {object} params
   */
  loops({ trips, loops, hasSeries }, params) {
    return [trips.map((words) => html("p", {}, words)), hasSeries && loops.at(-1)?.count > 1 && this.series.update(params, loops.at(-1))];
  }

  /** @param {Record<string, any>} array */
  pictures(array) {
    const { size, figures, leading, index, elements, dtype, notes } = array;
    if (!size) return html("p.ji-quiet", {}, "It has no elements.");
    const axes = leading.map((count, axis) => this.input(array.axisNames[axis]).show(array.axisNames[axis], index[axis], count, (x) => this.choose({ ...this.options, index: index.with(axis, x) })));
    const isListed = elements && (size === 1 || !dtype.includes("float"));
    const isSaidAbove = this.store.focus === "stop";
    return [
      !isSaidAbove && notes.map((note) => html("p.ji-notice", {}, prose(note))),
      (isListed || (elements && !heatmapHasWords(array))) && html("p", {}, html("code.ji-path", {}, elements)),
      arrayFigures(array),
      !elements && figures.min < figures.max && histogramChart(array),
      !isListed && [axes, heatmapChart(array)],
    ];
  }
}

/**
 * @param {import("./store.js").Store} store
 * @param {Task} task
 */
export async function measureMagnitudes(store, task) {
  const { trace, call, steps } = store;
  const found = await task.run("magnitudes", { trace: trace.id, call, steps });
  const legend = "Largest |value| in each box's last result";
  if (found) store.addColouring(trace.id, { ...found, call, name: "magnitude", legend, combine: "last", isLog: true, format: numberText });
  return Boolean(found);
}
