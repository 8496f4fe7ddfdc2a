/** The stages of a call as a chart, with a column for each device. */

import { html } from "./dom.js";
import { preciseTime, widthOf } from "./run-units.js";

/** Each group has a scale of its own, as compiling takes far longer than a call. */
const STAGE_GROUPS = [
  ["Once", { trace: "trace", compile: "compile", firstRun: "first run" }],
  ["Each call", { transferIn: "transfer in", run: "run", transferOut: "transfer out", total: "with transfers" }],
];

/**
 * @param {{median: number, low?: number, high?: number, count?: number, bytes?: string}} stage
 * @param {string} key
 * @param {number} longest
 */
function stageCell({ median, low, high, count, bytes }, key, longest) {
  const whisker = count && html("span.ji-whisker", { style: { left: widthOf(low, longest), width: widthOf(high - low, longest) } });
  const bar = html("div.ji-stage", {}, html(`span.ji-fill.${key}`, { style: { width: widthOf(median, longest) } }), whisker);
  const spread = count && html("span.ji-quiet", {}, ` ± ${preciseTime((high - low) / 2)}`, bytes && ` · ${bytes}`);
  return html("td", { title: count && `Median of ${count.toLocaleString("en")}` }, html("div", {}, html("b", {}, preciseTime(median)), spread), bar);
}

/** @param {{timings: any[]}} comparison */
export function timingChart({ timings }) {
  const row = (name, cells) => html("tr", {}, html("th", { scope: "row" }, name), cells);
  const heading = (name) => html("tr.ji-stage-group", {}, html("th", { scope: "rowgroup", colspan: timings.length + 1 }, name));
  const groups = STAGE_GROUPS.map(([name, stages]) => {
    const longest = Math.max(...timings.flatMap((x) => Object.keys(stages).map((key) => x[key].high ?? x[key].median)));
    return html("tbody", {}, heading(name), Object.entries(stages).map(([key, label]) => row(label, timings.map((x) => stageCell(x[key], key, longest)))));
  });
  const compared = (text) => timings.map((x, index) => html("td", {}, index ? html("b", {}, text(x)) : html("span.ji-quiet", {}, "–")));
  const comparison = timings.length > 1 && [
    heading(`Against ${timings[0].device}`),
    row("speed-up", compared((x) => [`${x.speedUp.toFixed(2)}×`, html("span.ji-quiet", {}, " with transfers")])),
    row("largest difference", compared((x) => x.difference)),
  ];
  const devices = html("tr", {}, html("td"), timings.map((x) => html("th", { scope: "col" }, x.device)));
  return [
    html("table.ji-stages-chart", {}, html("thead", {}, devices), groups, html("tbody", {}, comparison)),
    html("p.ji-quiet.ji-small", {}, "Tracing starts from the recorded equations. Calls are medians after a warm-up, and a whisker spans the middle half."),
  ];
}
