/** The pane that describes whatever is selected. */

import { itemDetails } from "./details-item.js";
import { callbackDetails, entryDetails, traceDetails } from "./details-row.js";
import { fill, html } from "./dom.js";

/**
 * @param {import("./store.js").Store} store
 * @returns {HTMLElement}
 */
export function detailsPane(store) {
  const element = html("aside.ji-details", { "aria-label": "Selection", tabindex: 0 });
  const views = { trace: traceDetails, entry: entryDetails, callback: callbackDetails, item: itemDetails };
  let described;
  store.subscribe(() => {
    const subject = store[store.focus];
    const hadFocus = element.contains(document.activeElement);
    fill(element, subject ? views[store.focus](store) : html("p.ji-empty", {}, "Select a row to see its source and types."));
    if (subject !== described) element.scrollTop = 0;
    if (hadFocus) element.focus({ preventScroll: true });
    described = subject;
  });
  return element;
}
