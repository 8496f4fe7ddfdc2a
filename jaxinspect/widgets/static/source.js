/** The user's source around one line. */

import { html } from "./dom.js";

const CONTEXT_LINES = 2;
const DEEPEST_HANG = 6;

/** @param {?import("./data.js").Place} place Only its own line. */
export function sourceLine(place) {
  const runs = place?.lines[place.line];
  return runs && html("div.ji-source", {}, runs.map(([style, text], index) => html("span", { class: style }, index ? text : text.trimStart())));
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
  const texts = known.map((number) => place.lines[number].map((run) => run[1]).join(""));
  // The pane is narrow, so the indentation that all lines share goes.
  const indent = Math.min(...texts.filter((text) => text.trim()).map((text) => text.search(/\S/)));
  const lines = known.map((number, row) => {
    const runs = place.lines[number].map(([style, text], index) =>
      html("span", { class: style }, index ? text : text.slice(indent)),
    );
    const onclick = actionFor(place.label.replace(/\d+$/, number));
    const role = [number === place.line && "current", onclick && "linked"].filter(Boolean).join(" ");
    const gutter = html("span.ji-gutter", {}, number === place.line ? `${number}▸` : `${number} `);
    // What wraps goes deeper than the line's own indentation, so that it is not read as a statement.
    const hang = `${Math.min(Math.max(texts[row].search(/\S/) - indent, 0) + 2, DEEPEST_HANG)}ch`;
    const code = html("span", { style: { paddingLeft: hang, textIndent: `-${hang}` } }, runs);
    return html("div", { class: role, ...(onclick && { onclick }) }, gutter, code);
  });
  return [heading, lines.length > 0 && html("div.ji-source", {}, lines)];
}
