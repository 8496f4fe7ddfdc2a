/** The Run tab. */

import { html } from "./dom.js";

/**
 * @param {import("./store.js").Store} store
 * @returns {{element: HTMLElement, update: () => void}} `update` is called after each change while the tab is shown.
 */
export function runTab(store) {
  return { element: html("p.ji-empty"), update: () => {} };
}
