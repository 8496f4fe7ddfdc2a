/** The panel: a summary, the tabs, and the details of the selection. */

import { arrange } from "./arrangement.js";
import { reportOf } from "./data.js";
import { showStop } from "./debug-bar.js";
import { detailsPane } from "./details.js";
import { button, fill, html } from "./dom.js";
import { keepFocus } from "./focus.js";
import { stepPicker } from "./step-picker.js";
import { Store } from "./store.js";
import { TAB_VIEWS } from "./tab-views.js";
import { unpack } from "./unpack.js";

const STAGE_MEANINGS = {
  primal: "The function as you wrote it",
  linearized: "The function with its derivative, running forward",
  transposed: "The forward pass, then the derivative running backward",
};
const CUT_OFF_NOTICE = "The kernel has stopped or restarted. You can still read this panel. To replay, debug or time, run the cell again.";

/** @param {import("./data.js").Finding} finding */
function isGrave(finding) {
  return finding.severity !== "note";
}

/** @param {Store} store A program's traces are the stages that led to it. */
function stagePicker(store) {
  const { traces, isProgram } = store.report;
  if (!isProgram || traces.length < 2) return null;
  const buttons = traces.map((trace) => button(trace.kind, `Stage: ${trace.kind}`, () => store.selectTrace(trace)));
  buttons.forEach((x, index) => (x.title = STAGE_MEANINGS[traces[index].kind] ?? x.title));
  store.subscribe(() => buttons.forEach((x, index) => x.setAttribute("aria-pressed", traces[index] === store.trace)));
  return html("div.ji-stages", {}, buttons.map((x, index) => [index > 0 && "→", x]));
}

/** @param {Store} store */
function tabList(store) {
  const names = store.report.tabs;
  const buttons = names.map((tab) => html("button", { type: "button", role: "tab", onclick: () => store.set({ tab }) }, tab, html("span.ji-count")));
  const countRows = () => {
    const { traces, entries, callbacks, diagnosis } = store.report;
    const rows = { Findings: diagnosis.findings, Traces: traces, Caches: entries, Callbacks: callbacks };
    buttons.forEach(({ lastChild: count }, index) => {
      count.textContent = rows[names[index]]?.filter((row) => !(row.id < 0)).length || "";
      count.hidden = !count.textContent;
      count.classList.toggle("grave", names[index] === "Findings" && diagnosis.findings.some(isGrave));
    });
  };
  store.subscribe(countRows);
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
  return html("div.ji-tabs", { role: "tablist", hidden: names.length === 1, onkeydown }, buttons);
}

/**
 * @param {HTMLElement} host
 * @param {string} packed
 * @param {?import("./kernel.js").Ask} ask
 * @returns {Promise<Store>}
 */
export async function mountPanel(host, packed, ask) {
  const store = new Store(reportOf(await unpack(packed)), ask);
  const { title, diagnosis, stop } = store.report;
  if (diagnosis.findings.some(isGrave)) store.selectFinding(diagnosis.findings[0], "Findings");
  if (stop) showStop(store, stop);
  const summary = html("span");
  const main = html("div.ji-main", { role: "tabpanel" });
  const heading = html("div.ji-summary", {}, title && html("b", {}, title), summary);
  const top = html("div.ji-top", {}, html("div.ji-above-tabs", {}, heading, stepPicker(store)), html("div.ji-bar-of-tabs", {}, tabList(store), stagePicker(store)));
  const cutOff = html("p.ji-notice", { role: "alert" }, CUT_OFF_NOTICE);
  const panel = html("div.ji-panel", {}, top, cutOff, html("div.ji-body", {}, main, detailsPane(store)));
  keepFocus(panel);
  arrange(store, panel);
  fill(host, panel);

  const built = {};
  store.subscribe(() => {
    const tab = (built[store.tab] ??= TAB_VIEWS[store.tab](store));
    fill(main, tab.element);
    cutOff.hidden = !store.isCutOff;
    summary.textContent = store.report.summary;
    tab.update();
  });
  return store;
}
