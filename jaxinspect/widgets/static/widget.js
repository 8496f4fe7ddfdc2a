/** The entry point of the Jupyter widget. */

import { showStop } from "./debug-bar.js";
import { html } from "./dom.js";
import { addLayers } from "./history-tab.js";
import { Connection, attach } from "./jupyter.js";
import { askerOf } from "./kernel.js";
import { mountPanel } from "./panel.js";
import { addMeasured } from "./run-tab.js";

/** @param {import("./store.js").Store} store A reloaded page starts from the first report, and the kernel has gone on. */
async function catchUp(store) {
  const { diagnosis, measured, layers } = await store.ask("history");
  if (diagnosis) store.setDiagnosis(diagnosis);
  for (const result of measured) addMeasured(store, result);
  for (const answer of layers) addLayers(store, answer);
}

/** @param {import("./store.js").Store} store Python may have moved the debugger since it was displayed. */
async function findDebugger(store) {
  const { stop } = store;
  const state = await store.ask("debug", { trace: store.trace.id, command: "where" });
  if (store.stop === stop && !state.unavailable) showStop(store, state);
}

export default {
  /** @param {{model: any, el: HTMLElement}} view */
  async render({ model, el }) {
    const [host, connection] = [html("div"), new Connection({ model, el })];
    const store = await mountPanel(host, model.get("report"), askerOf(connection));
    connection.onEnd(() => store.set({ isCutOff: true }));
    attach({ model, el }, host);
    // Without an answer, the first report stands.
    Promise.allSettled([model.get("has_history") && catchUp(store), store.stop && findDebugger(store)]);
    return () => connection.release();
  },
};
