/** Describes the selected row of the Timeline tab. */

import { isSameLine } from "./data.js";
import { detailsHeading, linkedSource, section, traceLink } from "./details-parts.js";
import { html, link } from "./dom.js";
import { percentOf, preciseTime } from "./run-units.js";
import { LANE_MEANINGS } from "./timeline-data.js";

const MOST_LINKED_TRACES = 6;

/**
 * @param {import("./store.js").Store} store
 * @returns {import("./dom.js").Child}
 */
export function timeRowDetails(store) {
  const { lane, at, seconds } = /** @type {import("./timeline-data.js").TimeRow} */ (store.timeRow);
  const { traces, diagnosis, timeline } = store.report;
  const isHere = (/** @type {any} */ x) => isSameLine(x.at, at) || x.related?.some((/** @type {any[]} */ [, place]) => isSameLine(place, at));
  const findingLink = (/** @type {import("./data.js").Finding} */ x) => html("p", {}, link(x.title, () => store.selectFinding(x, "Findings")));
  const made = traces.filter((x) => !x.parent && isHere(x)).sort((a, b) => Number(a.id < 0) - Number(b.id < 0));
  return [
    detailsHeading(at?.label ?? "No line of yours", lane, `${preciseTime(seconds)}, ${percentOf(seconds, timeline.seconds)} of the recording`),
    html("p", {}, `${LANE_MEANINGS[lane]}.`),
    section("Line", linkedSource(store, at)),
    section("Findings", diagnosis.findings.filter(isHere).map(findingLink)),
    section("Traces", made.slice(0, MOST_LINKED_TRACES).map((x) => traceLink(store, x, "Calls"))),
  ];
}
