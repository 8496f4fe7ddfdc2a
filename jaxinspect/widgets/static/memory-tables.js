/** The tables of the Memory tab: what is alive at the peak, advice, and what stays alive. */

import { fill, html, link, prose } from "./dom.js";
import { selectRowByKey } from "./focus.js";
import { byteText } from "./memory-chart.js";
import { percentOf, widthOf } from "./run-units.js";

/** @typedef {import("./memory-chart.js").MemoryReport} MemoryReport */
/** @typedef {import("./dom.js").Child} Child */
/** @typedef {{cells: Child[], at?: string, select?: () => void}} BytesRow */

const BYTES_ROWS_A_PAGE = 50;
export const PEAK_VIEWS = ["Lines", "Layers", "Arguments"];

/**
 * @param {string} label
 * @param {string[]} headings The first column takes the width that the others leave.
 * @param {BytesRow[]} rows
 * @returns {HTMLElement}
 */
function bytesTable(label, headings, rows) {
  const [element, body] = [html("div.ji-table.ji-bytes"), html("tbody")];
  const line = (/** @type {BytesRow} */ { cells, at, select }, /** @type {number} */ index) => {
    const onclick = () => {
      for (const other of /** @type {HTMLElement[]} */ ([...body.children])) {
        other.setAttribute("aria-selected", String(other === row));
        other.tabIndex = other === row ? 0 : -1;
      }
      select?.();
    };
    const onkeydown = (/** @type {KeyboardEvent} */ event) => selectRowByKey(event, /** @type {HTMLElement[]} */ ([...body.children]));
    const row = html("tr", { tabindex: index ? -1 : 0, "data-at": at || null, onclick, onkeydown }, cells.map((cell) => html("td", {}, cell)));
    return row;
  };
  const table = html("table", { role: "grid", "aria-label": label }, html("thead", {}, html("tr", {}, headings.map((x) => html("th", {}, x)))), body);
  const showMore = () => {
    const shown = body.children.length;
    body.append(...rows.slice(shown, shown + BYTES_ROWS_A_PAGE).map((row, index) => line(row, shown + index)));
    const left = rows.length - body.children.length;
    fill(element, table, left > 0 && link(`Show more of the other ${left.toLocaleString("en")}`, showMore));
  };
  showMore();
  return element;
}

/**
 * @param {Child} title
 * @param {string} detail
 * @returns {Child}
 */
function titledCell(title, detail) {
  return [html("b", {}, title), detail && html("code.ji-quiet", { title: detail }, detail)];
}

/**
 * @param {number} bytes
 * @param {number} whole
 * @param {string} role
 * @returns {Child}
 */
function bytesCell(bytes, whole, role) {
  const bar = html("div.ji-stage", {}, html(`span.ji-fill.${role}`, { style: { width: widthOf(bytes, whole) } }));
  return [html("div.ji-bytes-figure", {}, byteText(bytes), html("span.ji-quiet", {}, percentOf(bytes, whole))), bar];
}

/**
 * @param {MemoryReport} report
 * @param {string} view
 * @param {(node: ?number, path?: string) => void} select
 * @returns {HTMLElement}
 */
export function peakTable({ lines, layers, peak, arguments: given }, view, select) {
  if (view === "Layers") {
    const rows = layers.map(([path, bytes]) => ({ cells: [titledCell(path, ""), bytesCell(bytes, peak, "layer")], select: () => select(null, path) }));
    return bytesTable("Alive at the peak", ["Layer", "Bytes"], rows);
  }
  const rows = (view === "Lines" ? lines : given).map(({ name, more, at, text, module, role, nbytes, node }) => {
    const title = [name, more && html("span.ji-quiet", {}, more), module && html("span.ji-quiet", {}, `  in ${module}`)];
    return { cells: [titledCell(title, `${at}  ${text}`.trim()), role, bytesCell(nbytes, peak, role)], at, select: () => select(node) };
  });
  return bytesTable("Alive at the peak", ["Alive at the peak", "Role", "Bytes"], rows);
}

/**
 * @param {MemoryReport} report
 * @param {?number} budget
 * @param {(node: ?number) => void} select
 * @returns {HTMLElement}
 */
export function adviceTable({ advice, peak }, budget, select) {
  const rows = advice.map(({ action, at, text, work, node, peak: lower }) => {
    const fits = budget !== null && lower <= budget && html("div.ji-fits", {}, "✓ fits");
    return { cells: [titledCell(html("span.ji-action", {}, prose(action)), `${at}  ${text}`.trim()), [work, fits], bytesCell(lower, peak, "layer")], at, select: () => select(node) };
  });
  return bytesTable("Advice", ["Change", "Cost", "New peak"], rows);
}

/**
 * @param {{groups: {type: string, count: number, nbytes: number, growth: number, like: string}[], nbytes: number[]}} alive
 * @returns {HTMLElement}
 */
export function aliveTable({ groups, nbytes: totals }) {
  const rows = groups.map(({ type, count, nbytes, growth, like }) => {
    const title = [type, html("span.ji-quiet", {}, ` ×${count.toLocaleString("en")}`)];
    const trend = growth ? html("span.ji-miss", {}, `+${byteText(Math.round(growth))}`) : "";
    return { cells: [titledCell(title, like && `like ${like}`), trend, bytesCell(nbytes, Math.max(...totals), "layer")] };
  });
  return bytesTable("Alive between calls", ["Arrays", "Each call", "At most"], rows);
}
