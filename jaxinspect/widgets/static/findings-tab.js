/** The Findings tab: what is wrong, on which line, and what to do. */

import { button, counted, fill, html, prose, showIn } from "./dom.js";
import { isNotebookKey, selectRowByKey } from "./focus.js";
import { sourceLine } from "./source.js";
import { Task } from "./task.js";

export const SEVERITY_SIGNS = { error: "✕", warning: "▲", note: "●" };
const BEFORE_DIAGNOSIS =
  "Nothing found so far. A needless recompile, a trace error, a leaked tracer, a NaN, a reused key or a wasted donation would appear here, with your line and a fix.";
const AFTER_DIAGNOSIS = "Nothing found, in the recording or in its replay.";

/** @param {import("./data.js").Finding} finding */
export function timesOf({ count, isLowerBound }) {
  return (isLowerBound ? "at least " : "") + counted(count, "time");
}

/** @param {import("./data.js").Finding} finding */
function findingCard(finding) {
  const { severity, title, count, at, module } = finding;
  const repeats = count > 1 && html("span.ji-badge", { title: timesOf(finding) }, `${finding.isLowerBound ? "at least " : ""}×${count.toLocaleString("en")}`);
  return html(
    `div.ji-finding.${severity}`,
    { role: "option" },
    html("div.ji-finding-head", {}, html("span.ji-severity", {}, `${SEVERITY_SIGNS[severity]} ${severity}`), html("b", {}, prose(title), " ", repeats), html("span.ji-quiet", {}, at?.label)),
    module && html("p.ji-quiet", {}, "In ", html("code", {}, module)),
    sourceLine(at),
    html("p", {}, prose(finding.message)),
    html("p", {}, html("b", {}, "Fix: "), prose(finding.remedy)),
  );
}

/** @param {import("./store.js").Store} store */
function diagnoseBar(store) {
  const task = new Task(store);
  const diagnose = async () => {
    if (task.request) return;
    const running = task.run("diagnose", {});
    update();
    const answer = await running;
    if (answer) store.setDiagnosis(answer);
    update();
  };
  const start = button("Diagnose", "Diagnose", diagnose);
  const hint = html("span.ji-quiet");
  const update = () => {
    const { isComplete } = store.report.diagnosis;
    const offer = store.canReplay ? "Replays the kept calls, without their side effects, to check values and gradients." : "The checks that need a replay were not run. Call diagnose() before exporting or saving.";
    start.hidden = !store.canReplay || isComplete;
    start.setAttribute("aria-disabled", Boolean(task.request)); // It keeps the focus, one Tab from Cancel.
    fill(hint, isComplete ? "✓ Diagnosed: the checks that need a replay are included." : offer).hidden = task.element.hasChildNodes();
  };
  return { element: html("div.ji-toolbar.ji-diagnose", {}, start, hint, task.element), update };
}

/**
 * @param {import("./store.js").Store} store
 * @returns {{element: HTMLElement, update: () => void}}
 */
export function findingsTab(store) {
  const bar = diagnoseBar(store);
  const scroller = html("div.ji-scroller");
  let [listed, cards] = [null, []];

  const onkeydown = (event) => {
    if (event.key === "Enter" && !isNotebookKey(event)) store.selectFinding(listed.findings[cards.indexOf(event.target)], "Graph");
    else selectRowByKey(event, cards);
  };
  const list = ({ findings, omitted, isComplete, unchecked }) => {
    cards = findings.map(findingCard);
    cards.forEach((card, index) => card.addEventListener("click", () => store.selectFinding(findings[index])));
    const more = omitted > 0 && html("p.ji-empty", {}, `${counted(omitted, "more finding")} can be read in Python.`);
    const empty = html("p.ji-empty", {}, isComplete ? AFTER_DIAGNOSIS : BEFORE_DIAGNOSIS, unchecked && html("b", {}, " ", prose(unchecked)));
    fill(scroller, cards.length ? [html("div", { role: "listbox", "aria-label": "Findings", onkeydown }, cards), more, unchecked && html("p.ji-unchecked", {}, prose(unchecked))] : empty);
  };

  const update = () => {
    if (listed !== store.report.diagnosis) list((listed = store.report.diagnosis));
    const chosen = listed.findings.indexOf(store.finding);
    cards.forEach((card, index) => {
      card.setAttribute("aria-selected", index === chosen);
      card.tabIndex = index === Math.max(chosen, 0) ? 0 : -1;
    });
    if (chosen >= 0) showIn(scroller, cards[chosen]);
    bar.update();
  };
  return { element: html("div.ji-table", {}, bar.element, scroller), update };
}
