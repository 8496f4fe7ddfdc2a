/** The pane that describes whatever is selected. */

import { stopDetails } from "./debug-bar.js";
import { findingDetails } from "./details-finding.js";
import { itemDetails, stageDetails } from "./details-item.js";
import { callbackDetails, entryDetails, traceDetails } from "./details-row.js";
import { fill, html } from "./dom.js";
import { timeRowDetails } from "./timeline-details.js";
import { ValueView } from "./values.js";

/**
 * @param {import("./store.js").Store} store
 * @returns {HTMLElement}
 */
export function detailsPane(store) {
  const element = html("aside.ji-details", { "aria-label": "Selection", tabindex: 0 });
  const trace = store.report.isProgram ? stageDetails : traceDetails;
  const views = { trace, entry: entryDetails, callback: callbackDetails, item: itemDetails, finding: findingDetails, stop: stopDetails, timeRow: timeRowDetails };
  const values = new ValueView(store);
  let described;
  store.subscribe(() => {
    const subject = store[store.focus];
    const { scrollTop } = element;
    const parts = subject && views[store.focus](store, values.update());
    fill(element, parts ?? html("p.ji-empty", {}, "Select a row to see its source and types."));
    element.scrollTop = subject === described ? scrollTop : 0;
    described = subject;
  });
  return element;
}
