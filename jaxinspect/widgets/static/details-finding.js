/** Describes a selected finding. */

import { factList } from "./details-calls.js";
import { detailsHeading, linkedSource, section, traceLink } from "./details-parts.js";
import { counted, html, link, prose } from "./dom.js";
import { timesOf } from "./findings-tab.js";
import { boxOfNode, inUsersTerms } from "./nodes.js";

const MOST_STOPS = 12;

/**
 * The operations that a fault passes through. Of a long path, both ends.
 * @param {import("./store.js").Store} store
 */
function pathList(store) {
  const stops = [];
  for (const node of store.finding.path) {
    const found = boxOfNode(store.graph, node);
    const stop = found && { box: inUsersTerms(found[0]), side: found[1] };
    if (stop && !(stops.at(-1)?.box === stop.box && stops.at(-1).side === stop.side)) stops.push(stop);
  }
  const row = ({ box, side }) => html("div.ji-path-stop", {}, link((side === "backward" ? "∂ " : "") + box.label, () => store.reveal(box, side)), html("span.ji-quiet", {}, box.at?.label));
  if (stops.length <= MOST_STOPS) return stops.map(row);
  const gap = html("div.ji-quiet", {}, `… ${counted(stops.length - MOST_STOPS + 1, "more operation")}`);
  return [stops.slice(0, MOST_STOPS - 4).map(row), gap, stops.slice(-3).map(row)];
}

/**
 * @param {import("./store.js").Store} store
 * @param {?HTMLElement} value
 */
export function findingDetails(store, value) {
  const { finding } = store;
  const isOwnGraph = finding.trace && finding.trace === store.trace && store.graph;
  const facts = [finding.severity, finding.phase && `${finding.phase} pass`, finding.count > 1 && timesOf(finding)];
  const show = isOwnGraph && store.tab !== "Graph" && link("Show it in the graph", () => store.selectFinding(finding, "Graph"));
  return [
    detailsHeading(prose(finding.title), finding.kind, facts.filter(Boolean).join(" · ")),
    store.tab !== "Findings" && html("p.ji-lines", {}, prose(finding.message)),
    show && html("p", {}, show),
    !store.report.isProgram && traceLink(store, finding.trace, "In"),
    finding.module && html("p", {}, html("code.ji-path", {}, finding.module)),
    section("Source", linkedSource(store, finding.at)),
    finding.libraryLines.map((place) => section("Which calls", linkedSource(store, place))),
    section("Details", factList(finding.details.map(([name, text]) => [name, html("span.ji-lines", {}, prose(text))]))),
    finding.related.map(([part, place]) => section(part, linkedSource(store, place))),
    value,
    isOwnGraph && section("Path", pathList(store)),
  ];
}
