/** The entry point of a sweep's live table. The kernel puts the chosen task's panel under it. */

import { fill, html } from "./dom.js";
import { isNotebookKey, keepFocus, rowAfterKey } from "./focus.js";
import { Connection, attach } from "./jupyter.js";
import { sweepColumns } from "./sweep-row.js";

const ENDED_STATES = ["done", "failed", "cancelled"];

/** @param {import("./sweep-row.js").SweepRow[]} rows */
function progressBar(rows) {
  const counts = [...ENDED_STATES, "running"].map((state) => [state, rows.filter((row) => row.state === state).length]);
  const finished = rows.filter((row) => ENDED_STATES.includes(row.state)).length;
  const range = { role: "progressbar", "aria-label": "Tasks finished", "aria-valuenow": finished, "aria-valuemax": rows.length };
  const part = ([state, count]) => html("div", { "data-state": state, style: { width: `${(100 * count) / rows.length}%` } });
  return html("div.ji-sweep-bar", range, counts.map(part));
}

class SweepTable {
  /** @param {Connection} connection */
  constructor(connection) {
    const { model } = connection;
    this.connection = connection;
    this.model = model;
    this.chosen = model.get("opened").index ?? null;
    this.ticket = model.get("opened").ticket;
    /** The row that each line shows now, as JSON. */
    this.shown = [];
    this.lines = model.get("rows").map((_, index) => html("tr", { onclick: () => this.toggle(index), onkeydown: (event) => this.press(event, index) }));
    this.top = html("div.ji-top");
    this.foot = html("div.ji-sweep-foot", { "aria-live": "polite" });
    this.headings = html("tr");
    const table = html("table", { role: "grid" }, html("thead", {}, this.headings), html("tbody", {}, this.lines));
    this.element = html("div.ji-panel.ji-sweep", {}, this.top, html("div.ji-table", {}, html("div.ji-scroller", {}, table)), this.foot);
    keepFocus(this.element);
  }

  /** @param {?number} index */
  open(index) {
    [this.chosen, this.ticket] = [index, Math.random()];
    this.connection.send({ open: index, ticket: this.ticket });
    this.updateChoice();
  }

  /** @param {number} index */
  toggle(index) {
    this.open(index === this.chosen ? null : index);
  }

  /**
   * @param {KeyboardEvent} event
   * @param {number} index
   */
  press(event, index) {
    if (isNotebookKey(event)) return;
    if (!["Enter", " "].includes(event.key)) return void rowAfterKey(event, this.lines)?.focus();
    event.preventDefault();
    this.toggle(index);
  }

  updateRows() {
    const changes = this.model.get("changes");
    const rows = this.model.get("rows").map((row, index) => changes[index] ?? row);
    const { name, summary } = this.model.get("heading");
    fill(this.top, html("div.ji-summary", {}, html("b", {}, name), html("span", {}, summary)), progressBar(rows));
    this.element.classList.toggle("without-curves", !rows.some((row) => row.curve.length));
    const columns = sweepColumns(rows);
    const layout = JSON.stringify(columns);
    const isRearranged = layout !== this.layout;
    this.layout = layout;
    if (isRearranged) fill(this.headings, columns.map(({ heading, style }) => html("th", { class: style }, heading)));
    rows.forEach((row, index) => {
      const [line, text] = [this.lines[index], JSON.stringify(row)];
      if (text === this.shown[index] && !isRearranged) return;
      const hasEnded = text !== this.shown[index] && line.dataset.state && ENDED_STATES.includes(row.state);
      [this.shown[index], line.dataset.state] = [text, row.state];
      // The cells stay, since a click is lost if what it began on is replaced.
      if (isRearranged) fill(line, columns.map(({ style }) => html("td", { class: style })));
      columns.forEach(({ cell }, column) => fill(line.cells[column], cell(row)));
      if (hasEnded && index === this.chosen) this.open(index);
    });
  }

  updateChoice() {
    this.lines.forEach((line, index) => {
      line.setAttribute("aria-selected", index === this.chosen);
      line.tabIndex = index === (this.chosen ?? 0) ? 0 : -1;
    });
    const opened = this.model.get("opened");
    const waiting = { note: "Opening the task's panel, as soon as the kernel is free…" };
    const hint = { note: "Choose a task to open its panel." };
    const { aborted, reason } = this.connection.signal;
    const { note, traceback } = this.chosen === null ? hint : opened.ticket === this.ticket ? opened : aborted ? {} : waiting;
    const failure = traceback && html("pre.ji-error", { tabindex: 0 }, traceback);
    fill(this.foot, failure, aborted ? html("p.ji-why", { role: "alert" }, reason.message) : note && html("p.ji-quiet", {}, note));
    if (failure) failure.scrollTop = failure.scrollHeight;
  }
}

export default {
  /** @param {{model: any, el: HTMLElement}} view */
  render({ model, el }) {
    const connection = new Connection({ model, el });
    const table = new SweepTable(connection);
    for (const name of ["rows", "changes", "heading"]) model.on(`change:${name}`, () => table.updateRows());
    model.on("change:opened", () => table.updateChoice());
    table.updateRows();
    table.updateChoice();
    connection.onEnd(() => table.updateChoice());
    attach({ model, el }, table.element);
    return () => connection.release();
  },
};
