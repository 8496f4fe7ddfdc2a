/** What differs between a cache entry and the one before it. */

import { section } from "./details-parts.js";
import { button, counted, html, link, svg } from "./dom.js";

const DIFF_MARGIN = 12;

/**
 * @typedef {{markup: string, width: number, height: number}} DiffDrawing
 * @typedef {{changes: string[][], more: number, effects: string[], drawing: ?DiffDrawing}} EntryDiff
 */

/**
 * Called each time that the details are redrawn, which is after each `store.set`.
 * @param {import("./store.js").Store} store
 * @param {import("./data.js").Entry} entry
 * @returns {?HTMLElement}
 */
export function entryDiff(store, entry) {
  const found = store.report.entryDiffs[entry.id];
  if (found === undefined) return null;
  return section("What changed in the program", found ? entryDiffView(entry, found) : entryDiffOffer(store, entry));
}

/**
 * @param {import("./store.js").Store} store
 * @param {import("./data.js").Entry} entry
 */
function entryDiffOffer(store, entry) {
  if (!store.ask) {
    const call = html("code", {}, "jaxinspect.diff(entry.previous.trace, entry.trace)");
    return html("p.ji-quiet", {}, "This page holds only the first few comparisons. For this one, call ", call, ".");
  }
  const show = (answer) => {
    store.report.entryDiffs[entry.id] = answer;
    store.set({});
  };
  const compare = () => {
    show({ status: "Waiting for the kernel to compare them…" });
    store.ask("entryDiff", { entry: entry.id }).then(show, (error) => show({ status: error.message }));
  };
  return html("p", {}, link("Compare with the earlier entry", compare));
}

/**
 * @param {import("./data.js").Entry} entry
 * @param {EntryDiff & {status?: string}} found
 */
function entryDiffView(entry, { status, changes, more, effects, drawing }) {
  if (status) return html("p.ji-quiet", {}, status);
  if (!drawing) return html("p", {}, "Nothing: both entries hold the same program.");
  const open = (event) => openDiffDialog(event.currentTarget.closest(".ji-panel"), entry.name, drawing);
  return [
    changes.map(([kind, text]) => html(`div.ji-change.${kind}`, {}, text)),
    more > 0 && html("div.ji-quiet", {}, `… ${counted(more, "more change")}`),
    effects.length > 0 && html("p.ji-quiet", {}, `As a result: ${effects.join("; ")}`),
    html("p", {}, link("Show both graphs", open)),
  ];
}

/**
 * @param {Element} panel
 * @param {string} name
 * @param {DiffDrawing} drawing
 */
function openDiffDialog(panel, name, { markup, width, height }) {
  const size = [width + 2 * DIFF_MARGIN, height + 2 * DIFF_MARGIN];
  const viewBox = [-DIFF_MARGIN, -DIFF_MARGIN, ...size].join(" ");
  const picture = svg("svg", { class: "ji-drawing", role: "img", "aria-label": "The graphs before and after", width: size[0], viewBox });
  picture.innerHTML = markup; // Python drew it, and escaped the user's words.
  const heading = html("header", {}, html("b", {}, `${name}: the earlier entry, and this one`), button("×", "Close", () => dialog.close()));
  const onkeydown = (event) => event.key === "Escape" && dialog.close(); // JupyterLab takes the key.
  const dialog = html("dialog.ji-diff-dialog", { onclose: () => dialog.remove(), onkeydown }, heading, picture);
  panel.append(dialog);
  dialog.showModal();
}
