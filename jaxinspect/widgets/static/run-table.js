/** A profile's lines, boxes, nodes or operations, as a table that sorts by any column. */

import { fill, html, link } from "./dom.js";
import { selectRowByKey } from "./focus.js";
import { percentOf, preciseTime, widthOf } from "./run-units.js";

const TIMED_ROWS_A_PAGE = 100;

/**
 * @typedef {{name: string, detail: string, seconds: number, backward: number, shared: number, node: ?number, line?: ?number}} TimedRow
 */

/** @type {Record<string, (profile: any) => TimedRow[]>} */
export const PROFILE_ROWS = {
  Lines: ({ lines }) => lines.map((x) => ({ ...x, detail: x.text })),
  Boxes: ({ boxes }) => boxes.map((x) => ({ ...x, name: x.name.split(" › ").at(-1), detail: x.name })),
  Nodes: ({ byNode, sharedByNode, nodes }) =>
    Object.entries(byNode).map(([id, seconds]) => {
      const { op = `node ${id}`, at = "", text = "", phase } = nodes[id] ?? {};
      return { name: op, detail: `${at}  ${text}`, seconds, backward: phase === "backward" ? seconds : 0, shared: sharedByNode[id] ?? 0, node: Number(id) };
    }),
  Operations: ({ operations, nodes }) =>
    operations.map(({ name, kind, seconds, calls, line, nodes: ids }) => {
      const members = ids.map((id) => nodes[id]).filter(Boolean);
      const detail = `${kind}${calls > 1 ? ` ×${calls.toLocaleString("en")}` : ""}: ${[...new Set(members.map((x) => x.op))].join(", ") || (ids.length ? "" : "unattributed")}`;
      return { name, detail, seconds, backward: members[0]?.phase === "backward" ? seconds : 0, shared: 0, node: ids[0] ?? null, line };
    }),
};

/**
 * @param {TimedRow} row
 * @param {number} longest
 */
function phaseBar({ seconds, backward, node }, longest) {
  const part = (style, time) => time > 1e-12 && html(`span.ji-fill.${style}`, { style: { width: widthOf(time, longest) } });
  return html("div.ji-stage", {}, part(node === null ? "unattributed" : "forward", seconds - backward), part("backward", backward));
}

/**
 * @param {any} profile
 * @param {string} view
 * @param {(row: TimedRow) => void} select
 * @returns {HTMLElement}
 */
export function profileTable(profile, view, select) {
  const rows = PROFILE_ROWS[view](profile);
  if (!rows.length) return html("p.ji-empty", {}, view === "Boxes" ? "The functions, scopes and loops inside it appear here." : "It runs no operation of its own.");
  const longest = rows.reduce((most, x) => Math.max(most, x.seconds), 0);
  const part = (key) => (x) => (x[key] ? percentOf(x[key], x.seconds) : "");
  const columns = [
    { heading: view.replace(/(?<=x)es$|s$/, ""), key: "name", style: "what", cell: (x) => [html("b", {}, x.name), html("code.ji-quiet", { title: x.detail }, x.detail)] },
    { heading: "Time", key: "seconds", style: "cost", cell: (x) => [html("div", {}, preciseTime(x.seconds), html("span.ji-quiet", {}, percentOf(x.seconds, profile.total))), phaseBar(x, longest)] },
    rows.some((x) => x.backward) && { heading: "Backward", key: "backward", style: "number", cell: part("backward"), title: "The part that the backward pass takes" },
    rows.some((x) => x.shared) && { heading: "Shared", key: "shared", style: "number", cell: part("shared"), title: "The part that is an estimated share of a fusion with other work" },
  ].filter(Boolean);
  const element = html("div.ji-table.ji-costs");
  let [sortKey, direction, limit, selected] = ["seconds", -1, TIMED_ROWS_A_PAGE, null];

  const order = (a, b) => {
    if (sortKey === "name") return a.name.localeCompare(b.name, "en", { numeric: true });
    return sortKey === "seconds" ? a.seconds - b.seconds : a[sortKey] / a.seconds - b[sortKey] / b.seconds || a.seconds - b.seconds;
  };
  const header = ({ heading, key, style, title }) => {
    const sort = () => {
      [sortKey, direction] = [key, key === sortKey ? -direction : key === "name" ? 1 : -1];
      draw();
      element.querySelector("[aria-sort] button").focus();
    };
    const isSorted = key === sortKey;
    return html("th", { class: style, title, "aria-sort": isSorted && (direction > 0 ? "ascending" : "descending") }, link([heading, isSorted && (direction > 0 ? " ↑" : " ↓")], sort));
  };
  const line = (row, index) => {
    const onclick = ({ currentTarget }) => {
      selected = row;
      for (const other of currentTarget.parentElement.children) {
        other.setAttribute("aria-selected", other === currentTarget);
        other.tabIndex = other === currentTarget ? 0 : -1;
      }
      select(row);
    };
    const onkeydown = (event) => selectRowByKey(event, [...event.currentTarget.parentElement.children]);
    return html("tr", { tabindex: index ? -1 : 0, "aria-selected": String(row === selected), onclick, onkeydown }, columns.map(({ cell, style }) => html("td", { class: style }, cell(row))));
  };
  const draw = () => {
    rows.sort((a, b) => direction * order(a, b));
    const table = html("table", { role: "grid" }, html("thead", {}, html("tr", {}, columns.map(header))), html("tbody", {}, rows.slice(0, limit).map(line)));
    const showMore = () => {
      limit += TIMED_ROWS_A_PAGE;
      draw();
    };
    fill(element, table, rows.length > limit && link(`Show more of the other ${rows.length - limit}`, showMore));
  };
  draw();
  return element;
}
