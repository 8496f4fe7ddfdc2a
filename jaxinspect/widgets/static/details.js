/** The pane that describes whatever is selected. */

import { itemDetails, stageDetails } from "./details-item.js";
import { callbackDetails, entryDetails, traceDetails } from "./details-row.js";
import { fill, html } from "./dom.js";
import { savedSection } from "./gradient.js";

/**
 * @param {import("./store.js").Store} store
 * @returns {HTMLElement}
 */
export function detailsPane(store) {
  const element = html("aside.ji-details", { "aria-label": "Selection", tabindex: 0 });
  const views = { trace: store.report.isProgram ? stageDetails : traceDetails, entry: entryDetails, callback: callbackDetails, item: itemDetails };
  let described;
  store.subscribe(() => {
    const subject = store[store.focus];
    const hadFocus = element.contains(document.activeElement);
    const [heading, ...rest] = subject ? views[store.focus](store) : [];
    const saved = store.focus === "trace" && store.graph && savedSection(store, store.graph.root);
    fill(element, subject ? [heading, saved, rest] : html("p.ji-empty", {}, "Select a row to see its source and types."));
    if (subject !== described) element.scrollTop = 0;
    if (hadFocus) element.focus({ preventScroll: true });
    described = subject;
  });
  return element;
}
