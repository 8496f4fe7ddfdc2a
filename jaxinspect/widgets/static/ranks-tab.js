/** The Ranks tab: where each process of a job stands. */

import { html, link, prose } from "./dom.js";

/** @typedef {{rank: number, calls: string, shared: string, state: string, line: string, age: string}} RankRow */

/**
 * @param {RankRow} row
 * @param {import("./store.js").Store} store
 */
function rankLine(row, store) {
  const counts = [String(row.rank), row.calls, row.shared].map((text) => html("td.number", {}, text));
  const age = row.age && html("span.ji-quiet", {}, ` · ${row.age}`);
  const source = row.line && html("div.ji-quiet", {}, html("code", {}, row.line));
  const own = store.report.diagnosis.findings.filter((/** @type {any} */ x) => x.kind === "ranks" && x.ranks.includes(row.rank));
  const findings = own.map((/** @type {any} */ x) => html("div", {}, link(prose(x.title), () => store.selectFinding(x, "Findings"))));
  return html("tr", {}, counts, html("td.wide", {}, prose(row.state), age, source, findings));
}

/** @param {import("./store.js").Store} store */
export function ranksTab(store) {
  const counts = ["Rank", "Calls", "With other ranks"].map((text) => html("th.number", {}, text));
  const headings = html("tr", {}, counts, html("th.wide", {}, "Where it stands"));
  const table = html("table", {}, html("thead", {}, headings), html("tbody", {}, store.report.ranks.map((/** @type {RankRow} */ x) => rankLine(x, store))));
  return { element: html("div.ji-table", {}, html("div.ji-scroller", {}, table)), update: () => {} };
}
