/** A table of rows that can be selected by mouse and keyboard, shown a page at a time. */

import { fill, html, link, showIn } from "./dom.js";
import { selectRowByKey } from "./focus.js";

const PAGE = 200;

/**
 * @template Row
 * @typedef {object} TableOptions
 * @property {Row[]} rows Those with a negative id are JAX's own.
 * @property {(rows: Row[]) => {heading: import("./dom.js").Child, cell: (row: Row) => import("./dom.js").Child, style?: string}[]} columns
 * @property {(row: Row) => void} select
 * @property {(row: Row) => boolean} isSelected
 * @property {(row: Row) => boolean} isRelated
 * @property {(row: Row) => string} [groupOf] The heading of a run of rows.
 * @property {string} whenEmpty
 */

/**
 * @template Row
 * @param {import("./store.js").Store} store
 * @param {TableOptions<Row>} options
 * @returns {{element: HTMLElement, update: () => void}}
 */
export function tableTab(store, options) {
  const scroller = html("div.ji-scroller");
  const internal = options.rows.filter((row) => row.id < 0).length;
  const toggle = html("input", { type: "checkbox", onchange: () => store.set({ showsInternal: toggle.checked }) });
  const label = `Show ${internal.toLocaleString("en")} from inside JAX and libraries`;
  let [lines, limit, builtWithInternal] = [new Map(), PAGE, null];

  const line = (row, columns) => {
    const onkeydown = (event) => selectRowByKey(event, [...lines.values()]);
    const cells = columns.map(({ cell, style }) => html("td", { class: style }, cell(row)));
    return html("tr", { class: row.id < 0 && "internal", onclick: () => options.select(row), onkeydown }, cells);
  };

  const bodies = (colspan) => {
    const groups = Map.groupBy(lines.keys(), (row) => options.groupOf?.(row));
    return [...groups].map(([heading, rows]) => {
      const top = heading && html("tr.ji-group", {}, html("th", { colspan, scope: "rowgroup" }, heading));
      return html("tbody", {}, top, rows.map((row) => lines.get(row)));
    });
  };

  const build = (wanted) => {
    const rows = options.rows.filter((row) => row.id >= 0 || store.showsInternal);
    const columns = options.columns(rows);
    limit = Math.max(limit, rows.indexOf(wanted) + 1);
    lines = new Map(rows.slice(0, limit).map((row) => [row, line(row, columns)]));
    const headings = html("tr", {}, columns.map(({ heading, style }) => html("th", { class: style }, heading)));
    const table = html("table", { role: "grid" }, html("thead", {}, headings), bodies(columns.length));
    const showMore = () => {
      [limit, builtWithInternal] = [limit + PAGE, null];
      update();
    };
    const more = rows.length > limit && link(`Show more of the other ${rows.length - limit}`, showMore);
    fill(scroller, rows.length ? [table, more] : html("p.ji-empty", {}, options.whenEmpty));
    builtWithInternal = store.showsInternal;
  };

  const update = () => {
    const selected = options.rows.find(options.isSelected);
    if (builtWithInternal !== store.showsInternal || (selected?.id >= 0 && !lines.has(selected))) build(selected);
    toggle.checked = store.showsInternal;
    const tabStop = lines.get(selected) ?? lines.values().next().value;
    for (const [row, element] of lines) {
      element.setAttribute("aria-selected", row === selected);
      element.classList.toggle("related", row !== selected && options.isRelated(row));
      element.tabIndex = element === tabStop ? 0 : -1;
    }
    if (lines.has(selected)) showIn(scroller, lines.get(selected));
  };

  const footer = internal > 0 && html("label.ji-footer", {}, toggle, label);
  return { element: html("div.ji-table", {}, scroller, footer), update };
}
