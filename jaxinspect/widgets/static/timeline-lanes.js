/** The lanes of the Timeline tab: each kind of work on the host, the device, and the time of each step. */

import { html, svg } from "./dom.js";
import { percentOf, preciseTime, widthOf } from "./run-units.js";
import { LANE_MEANINGS, timeByLane, timeWithin } from "./timeline-data.js";

/** @typedef {import("./timeline-data.js").TimeRow} TimeRow */
/** @typedef {import("./timeline-data.js").TimeWindow} TimeWindow */
/** @typedef {{selectRow: (row: TimeRow) => void, zoom: (window: TimeWindow) => void, selectStep: (position: number) => void}} LaneActions */

const LANE_COLUMNS = 120;
const SHORTEST_DRAG = 0.01;
const SAMPLING_ERROR = 0.05;
const DEVICE_MEANING = "Filled while the device has unfinished work, and empty while it is idle. Pale while a call is being sent, when it may be either";

/**
 * @param {{busy: number, unsure: number}} device
 * @param {number} seconds
 */
function busyShare({ busy, unsure }, seconds) {
  const [least, most] = [busy, busy + unsure].map((x) => Math.round((100 * x) / seconds));
  return least < most && unsure > Math.min(busy, SAMPLING_ERROR * seconds) ? `${least}–${most}%` : percentOf(busy, seconds);
}

/**
 * @param {number[]} heights From 0 to 1, one for each column.
 * @param {string} style
 */
function laneArea(heights, style) {
  const corners = heights.flatMap((height, column) => [column, column + 1].map((x) => `${x} ${(1 - height).toFixed(3)}`));
  return svg("path", { class: style, d: `M0 1L${corners.join("L")}L${LANE_COLUMNS} 1Z` });
}

/**
 * A click gives the column, and a drag the two shares of the width that it spans.
 * @param {SVGElement[]} areas
 * @param {(column: number) => void} onClick
 * @param {(from: number, to: number) => void} onDrag
 */
function lanePlot(areas, onClick, onDrag) {
  const brush = html("div.ji-brush", { hidden: true });
  const plot = html("div.ji-lane-plot", {}, svg("svg", { viewBox: `0 0 ${LANE_COLUMNS} 1`, preserveAspectRatio: "none" }, areas), brush);
  let began = NaN;
  const spanTo = (/** @type {PointerEvent} */ { clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    const share = Math.min(Math.max((clientX - left) / width, 0), 1);
    return Number.isNaN(began) ? [share, share] : [Math.min(began, share), Math.max(began, share)];
  };
  plot.onpointerdown = (event) => {
    [began] = spanTo(event);
    plot.setPointerCapture(event.pointerId);
  };
  plot.onpointermove = (event) => {
    const [from, to] = spanTo(event);
    brush.hidden = to - from < SHORTEST_DRAG;
    Object.assign(brush.style, { left: widthOf(from, 1), width: widthOf(to - from, 1) });
  };
  plot.onpointercancel = () => {
    [began, brush.hidden] = [NaN, true];
  };
  plot.onpointerup = (event) => {
    if (Number.isNaN(began)) return;
    const [from, to] = spanTo(event);
    [began, brush.hidden] = [NaN, true];
    if (to - from < SHORTEST_DRAG) onClick(Math.min(Math.floor(from * LANE_COLUMNS), LANE_COLUMNS - 1));
    else onDrag(from, to);
  };
  return plot;
}

/**
 * @param {import("./timeline-data.js").TimedSteps} steps
 * @param {TimeWindow[]} columns
 * @returns {number[]} For each column the position of its slowest step, or -1.
 */
function slowestByColumn({ starts, seconds }, columns) {
  return columns.map(([from, to]) => {
    const overlaps = (/** @type {number} */ n) => starts[n] < to - 1e-6 && starts[n] + seconds[n] > from + 1e-6;
    return starts.reduce((best, _, n) => (overlaps(n) && !(seconds[best] >= seconds[n]) ? n : best), -1);
  });
}

/**
 * @param {import("./timeline-data.js").TimelineData} timeline
 * @param {TimeWindow} window
 * @param {Map<TimeRow, number>} amounts The seconds of each row within the window.
 * @param {?TimeRow} selected
 * @param {LaneActions} actions
 * @returns {HTMLElement}
 */
export function timeLanes(timeline, [from, to], amounts, selected, actions) {
  const [seconds, width] = [to - from, (to - from) / LANE_COLUMNS];
  const columns = Array.from({ length: LANE_COLUMNS }, (_, n) => /** @type {TimeWindow} */ ([from + n * width, from + (n + 1) * width]));
  const sums = columns.map((column) => timeWithin(timeline, column));
  const zoom = (/** @type {number} */ a, /** @type {number} */ b) => actions.zoom([from + a * seconds, from + b * seconds]);
  const lane = (/** @type {string} */ name, /** @type {string} */ title, /** @type {HTMLElement} */ plot, /** @type {string} */ figure) =>
    html("div.ji-lane", { "data-lane": name, title }, html("span", {}, name), plot, html("span.ji-lane-figure", {}, figure));

  const hostLanes = [...timeByLane(amounts)].map(([name, total]) => {
    const own = sums.map(({ byRow }) => [...byRow].filter(([row]) => row.lane === name).sort((a, b) => b[1] - a[1]));
    const areas = [laneArea(own.map((rows) => rows.reduce((sum, [, x]) => sum + x, 0) / width), "all")];
    if (selected?.lane === name) areas.push(laneArea(sums.map(({ byRow }) => (byRow.get(selected) ?? 0) / width), "selected"));
    const plot = lanePlot(areas, (column) => own[column].length && actions.selectRow(own[column][0][0]), zoom);
    return lane(name, LANE_MEANINGS[name], plot, percentOf(total, seconds));
  });
  const deviceAreas = [laneArea(sums.map((x) => (x.busy + x.unsure) / width), "unsure"), laneArea(sums.map((x) => x.busy / width), "all")];
  const device =
    timeline.device.some((x) => x !== "unknown") &&
    lane("device", DEVICE_MEANING, lanePlot(deviceAreas, () => {}, zoom), `${busyShare(timeWithin(timeline, [from, to]), seconds)} busy`);
  const { steps } = timeline;
  const slowest = steps ? slowestByColumn(steps, columns) : [];
  const times = slowest.map((n) => steps?.seconds[n] ?? 0);
  const longest = Math.max(0, ...times);
  const stepLane =
    longest > 0 &&
    lane("step time", "The slowest step at each moment. Click one to zoom to it", lanePlot([laneArea(times.map((x) => x / longest), "all")], (column) => slowest[column] >= 0 && actions.selectStep(slowest[column]), zoom), `≤ ${preciseTime(longest)}`);
  const axis = html("div.ji-lane.ji-quiet", {}, html("span"), html("div.ji-axis", {}, [from, (from + to) / 2, to].map((x) => html("span", {}, timeMark(x, seconds)))), html("span"));
  return html("div.ji-lanes", { role: "img", "aria-label": "The share of time that each kind of work takes, moment by moment" }, hostLanes, html("div.ji-lanes-apart", {}, device, stepLane), axis);
}

/**
 * @param {number} time
 * @param {number} span Of the axis, which decides the number of digits.
 */
export function timeMark(time, span) {
  return `${time.toFixed(Math.min(Math.max(2 - Math.floor(Math.log10(span)), 0), 6))} s`;
}
