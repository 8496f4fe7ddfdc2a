/** Chooses the step of the selected function that values, colours, the debugger and timings are about. */

import { IndexInput } from "./controls.js";
import { button, fill, html } from "./dom.js";

/**
 * @param {import("./store.js").Store} store
 * @returns {HTMLElement}
 */
export function stepPicker(store) {
  const input = new IndexInput();
  const element = html("div.ji-step-picker", { role: "group", "aria-label": "The step that is shown" });
  const choose = (/** @type {number} */ step) => store.chooseCall(store.trace, step);
  const move = (/** @type {number} */ by) => {
    const step = (store.call ?? 0) + by;
    if (step >= 0 && step < store.series.count) choose(step);
  };
  const [earlier, later] = [button("‹", "Previous step", () => move(-1)), button("›", "Next step", () => move(1))];
  store.subscribe(() => {
    const { series, call } = store;
    element.hidden = !series || !(store.canReplay || store.tab === "History");
    if (element.hidden) return;
    earlier.setAttribute("aria-disabled", String(!call));
    later.setAttribute("aria-disabled", String(call === series.count - 1));
    fill(element, input.show("Step", call ?? series.count - 1, series.count, choose), earlier, later);
  });
  return element;
}
