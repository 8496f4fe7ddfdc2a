/** The Ranks tab: where each process of a job stands. */

import { html, prose } from "./dom.js";

/** @typedef {{rank: number, calls: string, shared: string, state: string, line: string}} RankRow */

/** @param {RankRow} row */
function rankLine(row) {
  const counts = [String(row.rank), row.calls, row.shared].map((text) => html("td.number", {}, text));
  const source = row.line && html("div.ji-quiet", {}, html("code", {}, row.line));
  return html("tr", {}, counts, html("td.wide", {}, prose(row.state), source));
}

/** @param {{report: {ranks: RankRow[]}}} store */
export function ranksTab(store) {
  const counts = ["Rank", "Calls", "With other ranks"].map((text) => html("th.number", {}, text));
  const headings = html("tr", {}, counts, html("th.wide", {}, "Where it stands"));
  const table = html("table", {}, html("thead", {}, headings), html("tbody", {}, store.report.ranks.map(rankLine)));
  return { element: html("div.ji-table", {}, html("div.ji-scroller", {}, table)), update: () => {} };
}
