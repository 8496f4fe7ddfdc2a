/** The user's source around one line. */

import { html } from "./dom.js";

const CONTEXT_LINES = 2;
const DEEPEST_HANG = 6;

/**
 * A highlighted line that can wrap after a parenthesis or a dot, so that no name is cut in two.
 * @param {string[][]} runs The style and the text of each.
 * @param {number} cut How much of the indentation goes.
 */
function wrappingCode(runs, cut) {
  const pieces = (text) => text.split(/(?<=[(.])(?![)\d])/).map((piece) => [piece, /[(.]$/.test(piece) && html("wbr")]);
  return runs.map(([style, text], index) => html("span", { class: style }, pieces(index ? text : text.slice(cut))));
}

/** @param {string[][]} runs Infinite for a blank line. */
function indentOf(runs) {
  const column = runs.map((run) => run[1]).join("").search(/\S/);
  return column < 0 ? Infinity : column;
}

/** @param {?import("./data.js").Place} place Only its own line. */
export function sourceLine(place) {
  const runs = place?.lines[place.line];
  return runs && html("div.ji-source", {}, wrappingCode(runs, indentOf(runs)));
}

/**
 * @param {?import("./data.js").Place} place
 * @param {(label: string) => ?(() => void)} actionFor What a click on the line with this label does.
 * @returns {import("./dom.js").Child}
 */
export function sourceView(place, actionFor = () => null) {
  if (!place) return null;
  const heading = html("div.ji-quiet", {}, `${place.label}, in ${place.function}`);
  const numbers = Array.from({ length: 2 * CONTEXT_LINES + 1 }, (_, i) => place.line - CONTEXT_LINES + i);
  const known = numbers.filter((number) => place.lines[number]);
  // The pane is narrow, so the indentation that all lines share goes.
  const indent = Math.min(...known.map((number) => indentOf(place.lines[number])));
  const lines = known.map((number) => {
    const runs = place.lines[number];
    const onclick = actionFor(place.label.replace(/\d+$/, number));
    const role = [number === place.line && "current", onclick && "linked"].filter(Boolean).join(" ");
    const gutter = html("span.ji-gutter", {}, number === place.line ? `${number}▸` : `${number} `);
    // What wraps goes deeper than the line's own indentation, so that it is not read as a statement.
    const hang = `${Math.min((indentOf(runs) - indent || 0) + 2, DEEPEST_HANG)}ch`;
    const code = html("span", { style: { paddingLeft: hang, textIndent: `-${hang}` } }, wrappingCode(runs, indent));
    return html("div", { class: role, ...(onclick && { onclick }) }, gutter, code);
  });
  return [heading, lines.length > 0 && html("div.ji-source", {}, lines)];
}
