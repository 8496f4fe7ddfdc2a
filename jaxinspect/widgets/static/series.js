/** The selected value over all steps of its loop. */

import { button, fill, html } from "./dom.js";
import { curveChart } from "./history-curve.js";
import { Task } from "./task.js";

/** It outlives each redrawing of the details, so that a chart stays while its steps are chosen. */
export class SeriesView {
  /** @param {any} store */
  constructor(store) {
    this.store = store;
    this.task = new Task(store);
    this.body = html("div");
    this.element = html("div.ji-series", {}, this.body, this.task.element);
    /** @type {?string} What the chart is of. */
    this.subject = null;
    /** @type {?ReturnType<typeof curveChart>} */
    this.chart = null;
  }

  /**
   * @param {Record<string, any>} params The request for the value.
   * @param {{node: number, step: number, count: number}} loop The innermost around it.
   */
  update(params, loop) {
    const subject = JSON.stringify({ ...params, index: null, steps: { ...params.steps, [loop.node]: null } });
    if (subject !== this.subject) [this.subject, this.chart] = [subject, null];
    this.chart?.show(loop.step, []);
    const words = `Chart all ${loop.count.toLocaleString("en")} steps`;
    fill(this.body, this.chart?.element ?? button(words, words, () => this.draw(params, loop)));
    return this.element;
  }

  /**
   * @param {Record<string, any>} params
   * @param {{node: number, step: number, count: number}} loop
   */
  async draw(params, loop) {
    const { subject } = this;
    const answer = await this.task.run("series", params);
    if (!answer || subject !== this.subject) return;
    this.chart = curveChart(answer, answer.curve, (step) => this.store.setSteps({ [loop.node]: step }));
    this.update(params, loop);
  }
}
