/** The timeline that Python sends, and its sums over a window of time. */

import { placesOf } from "./data.js";

/**
 * @typedef {{lane: string, at: ?import("./data.js").Place, seconds: number}} TimeRow One kind of work at one line.
 * @typedef {{number: number, seconds: number, parts: [number, number][]}} StepParts
 * @typedef {{trace: number, count: number, numbers: number[], starts: number[], seconds: number[], note: string, typical: StepParts, slowest: StepParts}} TimedSteps
 * @typedef {[number, number]} TimeWindow
 * @typedef {object} TimelineData
 * @property {number} seconds
 * @property {number} samples
 * @property {TimeRow[]} rows
 * @property {number} overheadRow
 * @property {number[]} ends Of each stretch. The next three lists describe the same stretches.
 * @property {number[]} doing
 * @property {number[]} overheads
 * @property {string[]} device
 * @property {?TimedSteps} steps
 * @property {string} perfetto
 */

/** @type {Record<string, string>} In the order of the lanes. */
export const LANE_MEANINGS = {
  python: "Plain Python, such as a loader, and whatever it waits for",
  tracing: "Running your functions on placeholders",
  compiling: "Lowering and compiling",
  eager: "JAX operations outside jit, sent one by one",
  dispatch: "Calling a compiled function. On the CPU a small one runs within the call",
  transfer: "Copying arrays between the host and a device",
  waiting: "Waiting for the device to finish",
  debugger: "Paused in a debugger",
  jaxinspect: "Recording. A run without jaxinspect does not pay this",
};

/**
 * @param {any} data
 * @returns {TimelineData}
 */
export function timelineOf(data) {
  const places = placesOf(data);
  return { ...data, rows: data.rows.map((/** @type {any} */ row) => ({ ...row, at: places[row.place] ?? null })) };
}

/**
 * @param {TimelineData} timeline
 * @param {TimeWindow} window
 * @returns {{byRow: Map<TimeRow, number>, busy: number, unsure: number}} The seconds of each row within it,
 *   those of the device, and those in which a call was being sent, so that the device could not be asked.
 */
export function timeWithin({ rows, overheadRow, ends, doing, overheads, device }, [from, to]) {
  const byRow = new Map();
  const add = (/** @type {number} */ row, /** @type {number} */ seconds) => seconds > 0 && byRow.set(rows[row], (byRow.get(rows[row]) ?? 0) + seconds);
  let busy = 0;
  let unsure = 0;
  for (let index = ends.findIndex((end) => end > from); index >= 0 && index < ends.length; index++) {
    const start = ends[index - 1] ?? 0;
    if (start >= to) break;
    const seconds = Math.min(ends[index], to) - Math.max(start, from);
    const overhead = seconds && (overheads[index] * seconds) / (ends[index] - start);
    add(doing[index], seconds - overhead);
    add(overheadRow, overhead);
    if (device[index] === "busy") busy += seconds;
    else if (["dispatch", "eager"].includes(rows[doing[index]].lane)) unsure += seconds - overhead;
  }
  return { byRow, busy, unsure };
}

/**
 * @param {Iterable<[TimeRow, number]>} amounts
 * @returns {Map<string, number>} The seconds of each lane that has any, in the order of the lanes.
 */
export function timeByLane(amounts) {
  const sums = new Map(Object.keys(LANE_MEANINGS).map((lane) => [lane, 0]));
  for (const [{ lane }, seconds] of amounts) sums.set(lane, (sums.get(lane) ?? 0) + seconds);
  return new Map([...sums].filter(([, seconds]) => seconds > 0));
}
