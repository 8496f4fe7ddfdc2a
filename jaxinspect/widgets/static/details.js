/** The pane that describes whatever is selected. */

import { stopDetails } from "./debug-bar.js";
import { findingDetails } from "./details-finding.js";
import { itemDetails, stageDetails } from "./details-item.js";
import { callbackDetails, entryDetails, traceDetails } from "./details-row.js";
import { fill, html } from "./dom.js";
import { savedSection } from "./gradient.js";
import { ValueView } from "./values.js";

/**
 * @param {import("./store.js").Store} store
 * @returns {HTMLElement}
 */
export function detailsPane(store) {
  const element = html("aside.ji-details", { "aria-label": "Selection", tabindex: 0 });
  const trace = store.report.isProgram ? stageDetails : traceDetails;
  const views = { trace, entry: entryDetails, callback: callbackDetails, item: itemDetails, finding: findingDetails, stop: stopDetails };
  const values = new ValueView(store);
  let described;
  store.subscribe(() => {
    const subject = store[store.focus];
    const focused = element.contains(document.activeElement) && document.activeElement;
    const { scrollTop } = element;
    const [heading, ...rest] = subject ? views[store.focus](store, values.update()) : [];
    const saved = store.focus === "trace" && store.graph && savedSection(store, store.graph.root);
    fill(element, subject ? [heading, saved, rest] : html("p.ji-empty", {}, "Select a row to see its source and types."));
    element.scrollTop = subject === described ? scrollTop : 0;
    if (focused) (focused.isConnected ? focused : element).focus({ preventScroll: true });
    described = subject;
  });
  return element;
}
