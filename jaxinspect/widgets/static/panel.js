/** The panel: a summary, the tabs, and the details of the selection. */

import { cachesTab } from "./caches-tab.js";
import { callbacksTab } from "./callbacks-tab.js";
import { reportOf, unpack } from "./data.js";
import { detailsPane } from "./details.js";
import { fill, html } from "./dom.js";
import { graphTab } from "./graph-tab.js";
import { Store } from "./store.js";
import { tracesTab } from "./traces-tab.js";

const TABS = { Graph: graphTab, Traces: tracesTab, Caches: cachesTab, Callbacks: callbacksTab };

/** @param {Store} store */
function tabList(store) {
  const names = Object.keys(TABS);
  const { traces, entries, callbacks } = store.report;
  const rows = { Traces: traces, Caches: entries, Callbacks: callbacks };
  const buttons = names.map((tab) => {
    const count = rows[tab]?.filter((row) => row.id >= 0).length;
    const onclick = () => store.set({ tab });
    return html("button", { type: "button", role: "tab", onclick }, tab, count > 0 && html("span.ji-count", {}, `${count}`));
  });
  const onkeydown = (event) => {
    const step = { ArrowRight: 1, ArrowLeft: names.length - 1 }[event.key];
    if (!step) return;
    const next = buttons[(names.indexOf(store.tab) + step) % names.length];
    next.click();
    next.focus();
  };
  store.subscribe(() =>
    buttons.forEach((tab, index) => {
      tab.setAttribute("aria-selected", names[index] === store.tab);
      tab.tabIndex = names[index] === store.tab ? 0 : -1;
    }),
  );
  return html("div.ji-tabs", { role: "tablist", onkeydown }, buttons);
}

/**
 * @param {HTMLElement} host
 * @param {string} packed
 * @param {?(trace: number) => Promise<any>} fetchGraph
 */
export async function mountPanel(host, packed, fetchGraph) {
  const store = new Store(reportOf(await unpack(packed)), fetchGraph);
  const { title, summary } = store.report;
  const main = html("div.ji-main", { role: "tabpanel" });
  const heading = html("div.ji-summary", {}, title && html("b", {}, title), html("span", {}, summary));
  const top = html("div.ji-top", {}, heading, tabList(store));
  // Unless the focused element itself has this attribute, JupyterLab takes its keys for commands.
  const onfocusin = (event) => event.target.setAttribute("data-lm-suppress-shortcuts", "true");
  fill(host, html("div.ji-panel", { onfocusin }, top, html("div.ji-body", {}, main, detailsPane(store))));

  const built = {};
  store.subscribe(() => {
    const tab = (built[store.tab] ??= TABS[store.tab](store));
    if (tab.element.parentElement !== main) fill(main, tab.element);
    tab.update();
  });
}
