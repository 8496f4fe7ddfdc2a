/** The panel: a summary, the tabs, and the details of the selection. */

import { cachesTab } from "./caches-tab.js";
import { callbacksTab } from "./callbacks-tab.js";
import { reportOf, unpack } from "./data.js";
import { detailsPane } from "./details.js";
import { button, fill, html } from "./dom.js";
import { graphTab } from "./graph-tab.js";
import { pythonTab } from "./python-tab.js";
import { runTab } from "./run-tab.js";
import { Store } from "./store.js";
import { tracesTab } from "./traces-tab.js";

const TABS = { Graph: graphTab, Traces: tracesTab, Caches: cachesTab, Callbacks: callbacksTab, Python: pythonTab, Run: runTab };
const PROGRAM_TABS = ["Graph", "Python", "Run"];

/** @param {Store} store A program's traces are the stages that led to it. */
function stagePicker(store) {
  const { traces, isProgram } = store.report;
  if (!isProgram || traces.length < 2) return null;
  const buttons = traces.map((trace) => button(trace.kind, `Stage: ${trace.kind}`, () => store.selectTrace(trace)));
  store.subscribe(() => buttons.forEach((x, index) => x.setAttribute("aria-pressed", traces[index] === store.trace)));
  return html("div.ji-stages", {}, buttons.map((x, index) => [index > 0 && "→", x]));
}

/** @param {Store} store */
function tabList(store) {
  const names = store.report.isProgram ? PROGRAM_TABS : Object.keys(TABS).filter((tab) => tab !== "Python");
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
 * @param {?import("./kernel.js").Ask} ask
 */
export async function mountPanel(host, packed, ask) {
  const store = new Store(reportOf(await unpack(packed)), ask);
  const { title, summary } = store.report;
  const main = html("div.ji-main", { role: "tabpanel" });
  const heading = html("div.ji-summary", {}, title && html("b", {}, title), html("span", {}, summary));
  const top = html("div.ji-top", {}, heading, html("div.ji-bar-of-tabs", {}, tabList(store), stagePicker(store)));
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
