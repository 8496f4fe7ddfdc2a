/** The Timeline tab: lanes over time, a typical step beside the slowest, and a table by line. */

import { isSameLine } from "./data.js";
import { counted, fill, html, link } from "./dom.js";
import { selectRowByKey } from "./focus.js";
import { addMeasured } from "./run-tab.js";
import { percentOf, preciseTime, widthOf } from "./run-units.js";
import { Task } from "./task.js";
import { timeByLane, timelineOf, timeWithin } from "./timeline-data.js";
import { timeLanes, timeMark } from "./timeline-lanes.js";

/** @typedef {import("./timeline-data.js").TimeRow} TimeRow */
/** @typedef {import("./timeline-data.js").TimeWindow} TimeWindow */

const TIME_ROWS_A_PAGE = 50;
const THINNEST_NAMED_PART = 0.21;
const SHORTEST_WINDOW_S = 1e-4;

/**
 * The parts of a step, on a scale of its own, so that a far slower step does not flatten the other.
 * @param {import("./timeline-data.js").StepParts} step
 * @param {TimeRow[]} rows
 * @param {(row: TimeRow) => void} selectRow
 */
function stepBar({ parts, seconds }, rows, selectRow) {
  const amounts = parts.map(([row, amount]) => /** @type {[TimeRow, number]} */ ([rows[row], amount]));
  const pieces = [...timeByLane(amounts)].map(([lane, amount]) => {
    const [[slowest]] = amounts.filter(([row]) => row.lane === lane).sort((a, b) => b[1] - a[1]);
    const words = `${lane} ${preciseTime(amount)}`;
    const title = slowest.at ? `${words}, most of it at ${slowest.at.label}` : words;
    const attributes = { type: "button", "data-lane": lane, title, "aria-label": title, style: { width: widthOf(amount, seconds) }, onclick: () => selectRow(slowest) };
    return html("button", attributes, amount > 2 * THINNEST_NAMED_PART * seconds ? words : amount > THINNEST_NAMED_PART * seconds && lane);
  });
  return html("div.ji-step-bar", {}, pieces);
}

/**
 * @param {[TimeRow, number][]} amounts
 * @param {number} whole
 * @param {(row: TimeRow) => void} selectRow
 * @returns {Map<TimeRow, HTMLElement>}
 */
function timeTableRows(amounts, whole, selectRow) {
  const elements = new Map();
  const onkeydown = (/** @type {KeyboardEvent} */ event) => selectRowByKey(event, [...elements.values()]);
  for (const [row, seconds] of amounts) {
    const { at, lane } = row;
    const text = at?.lines[at.line]?.map((run) => run[1]).join("").trim();
    const where = at ? [html("b", {}, at.label), html("code.ji-quiet", { title: text }, text)] : html("span.ji-quiet", {}, lane === "jaxinspect" ? "The cost of recording" : "No line of yours");
    const figure = html("div.ji-bytes-figure", {}, preciseTime(seconds), html("span.ji-quiet", {}, percentOf(seconds, whole)));
    const bar = html("div.ji-stage", {}, html("span.ji-fill", { style: { width: widthOf(seconds, whole) } }));
    const cells = [where, lane, [figure, bar]].map((cell) => html("td", {}, cell));
    elements.set(row, html("tr", { "data-lane": lane, onclick: () => selectRow(row), onkeydown }, cells));
  }
  return elements;
}

/** @param {string} perfetto */
function saveTimeline(perfetto) {
  const href = URL.createObjectURL(new Blob([perfetto], { type: "application/json" }));
  html("a", { href, download: "timeline.trace.json" }).click();
  URL.revokeObjectURL(href);
}

/**
 * @param {import("./store.js").Store} store
 * @returns {{element: HTMLElement, update: () => void}}
 */
export function timelineTab(store) {
  const timeline = timelineOf(store.report.timeline);
  const { steps, rows } = timeline;
  const { rank } = store.report.timeline;
  const stepTrace = store.report.traces.find((x) => x.id === steps?.trace);
  const [heading, lanes, stepsView, table] = ["div.ji-time-heading", "div", "div.ji-steps", "div.ji-table.ji-bytes"].map((x) => html(x));
  const task = new Task(store);
  /** @type {?TimeWindow} */
  let zoomed = null;
  /** @type {?number} The step that is zoomed to. */
  let stepNumber = null;
  let [amounts, elements, limit] = [new Map(), new Map(), TIME_ROWS_A_PAGE];

  const selectRow = (/** @type {TimeRow} */ timeRow) => store.set({ timeRow, focus: "timeRow" });
  const zoom = (/** @type {?TimeWindow} */ window, /** @type {?number} */ number = null) => {
    [zoomed, stepNumber] = [window && [window[0], Math.max(window[1], window[0] + SHORTEST_WINDOW_S)], number];
    draw();
    update();
  };
  const selectStep = (/** @type {number} */ n) => {
    if (!steps) return;
    zoom([steps.starts[n], steps.starts[n] + steps.seconds[n]], steps.numbers[n]);
    if (stepTrace) store.chooseCall(stepTrace, steps.numbers[n]);
  };
  const profileLink = (/** @type {number} */ call) => {
    const profile = async () => {
      await store.chooseCall(stepTrace, call);
      const result = await task.run("profile", { trace: store.trace?.id, call, devices: [] });
      if (!result) return;
      addMeasured(store, result);
      store.set({ tab: "Run" });
    };
    return store.canReplay && stepTrace && link(`Profile step ${call.toLocaleString("en")}`, profile);
  };
  const stepView = (/** @type {string} */ name, /** @type {import("./timeline-data.js").StepParts} */ step) => {
    const show = link(`step ${step.number.toLocaleString("en")}`, () => selectStep(steps?.numbers.indexOf(step.number) ?? 0));
    const words = html("span", {}, html("b", {}, `${name} ${preciseTime(step.seconds)}`), " · ", show);
    return html("div", { role: "group", "aria-label": `${name} step` }, html("div.ji-axis", {}, words, profileLink(step.number)), stepBar(step, rows, selectRow));
  };

  const draw = () => {
    const whole = zoomed ? zoomed[1] - zoomed[0] : timeline.seconds;
    amounts = zoomed ? timeWithin(timeline, zoomed).byRow : new Map(rows.filter((x) => x.seconds > 0).map((x) => [x, x.seconds]));
    const sorted = [...amounts].sort((a, b) => Number(!a[0].at) - Number(!b[0].at) || b[1] - a[1]);
    elements = timeTableRows(sorted.slice(0, limit), whole, selectRow);
    const showMore = () => {
      limit += TIME_ROWS_A_PAGE;
      zoom(zoomed, stepNumber);
    };
    const top = html("thead", {}, html("tr", {}, ["Line", "Kind", "Time"].map((x) => html("th", {}, x))));
    const grid = html("table", { role: "grid", "aria-label": "Time by line" }, top, html("tbody", {}, [...elements.values()]));
    fill(table, grid, sorted.length > limit && link(`Show more of the other ${sorted.length - limit}`, showMore));
    const span = zoomed && (stepNumber === null ? `${timeMark(zoomed[0], whole)} to ${timeMark(zoomed[1], whole)}` : `Step ${stepNumber.toLocaleString("en")}, ${preciseTime(whole)}`);
    const hint = zoomed ? "" : `${rank === null ? "" : ` on rank ${rank},`} from ${counted(timeline.samples, "sample")}. Drag to zoom.`;
    const actions = [stepNumber !== null && profileLink(stepNumber), zoomed && link("Show all", () => zoom(null)), link("Save for Perfetto", () => saveTimeline(timeline.perfetto))];
    fill(heading, html("span", {}, html("b", {}, span || preciseTime(whole)), html("span.ji-quiet", {}, hint)), html("span", {}, actions));
  };
  const update = () => {
    const selected = store.focus === "timeRow" ? store.timeRow : null;
    const related = /** @type {any} */ (store)[store.focus]?.at;
    fill(lanes, timeLanes(timeline, zoomed ?? [0, timeline.seconds], amounts, selected, { selectRow, zoom, selectStep }));
    const tabStop = elements.get(selected) ?? elements.values().next().value;
    for (const [row, element] of elements) {
      element.setAttribute("aria-selected", row === selected);
      element.classList.toggle("related", row !== selected && isSameLine(row.at, related));
      element.tabIndex = element === tabStop ? 0 : -1;
    }
  };
  if (steps) fill(stepsView, stepView("Typical", steps.typical), stepView("Slowest", steps.slowest));
  draw();
  return { element: html("div.ji-time", {}, heading, lanes, stepsView, steps?.note && html("div.ji-quiet", {}, steps.note), task.element, table), update };
}
