/** Chooses what the graph is coloured by. Magnitudes are measured when they are chosen. */

import { offer } from "./controls.js";
import { html } from "./dom.js";
import { Task } from "./task.js";
import { measureMagnitudes } from "./values.js";

/**
 * @param {import("./store.js").Store} store
 * @returns {{element: HTMLElement, status: HTMLElement, update: () => void}}
 */
export function colourPicker(store) {
  const task = new Task(store);
  const select = html("select", { "aria-label": "Colour by", onchange: () => store.set({ colourBy: select.value }) });
  let measured;

  const measure = async () => {
    const wanted = (measured = JSON.stringify([store.trace.id, store.call, store.steps]));
    const isDone = await measureMagnitudes(store, task);
    if (isDone || wanted !== measured) return;
    measured = null;
    if (store.colourBy === "magnitude") store.set({ colourBy: "phase" });
  };
  const update = () => {
    const names = [...new Set(["phase", ...(store.canReplay ? ["magnitude"] : []), ...store.colourings.keys()])];
    const options = names.map((value) => html("option", { value }, `Colour: ${value}`));
    offer(select, options, names.includes(store.colourBy) ? store.colourBy : "phase");
    select.hidden = names.length === 1;
    if (select.value !== "magnitude") task.request?.cancel();
    else if (measured !== JSON.stringify([store.trace.id, store.call, store.steps])) measure();
  };
  return { element: select, status: task.element, update };
}
