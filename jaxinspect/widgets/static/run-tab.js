/** The Run tab: times or profiles a function or a part of one, on the devices that are picked. */

import { offer } from "./controls.js";
import { button, fill, html, prose } from "./dom.js";
import { colourByTime, profileView } from "./run-profile.js";
import { targetPicker } from "./run-targets.js";
import { timingChart } from "./run-timing.js";
import { Task } from "./task.js";

/**
 * @param {import("./store.js").Store} store
 * @param {any} result A timing or a profile.
 */
export function addMeasured(store, result) {
  store.report.measured.push(result);
  if (result.kind === "profile") colourByTime(store, result);
  else store.set({});
}

/**
 * @param {import("./store.js").Store} store
 * @returns {{element: HTMLElement, chosen: () => string[]}}
 */
function devicePicker(store) {
  const element = html("div.ji-devices", { role: "group", "aria-label": "Devices" }, html("span.ji-quiet", {}, "Asking the kernel for its devices…"));
  const choice = ({ label, facts }, index) =>
    html("label", {}, html("input", { type: "checkbox", value: label, checked: index === 0 }), html("code", {}, label), facts && html("span.ji-quiet", {}, facts));
  store.ask("devices").then(
    ({ devices, advice }) => {
      const hint = html("span.ji-quiet.ji-if-none", {}, "With none, it runs where it ran.");
      fill(element, devices.map(choice), hint, advice && html("p.ji-quiet.ji-small", {}, prose(advice)));
    },
    (error) => fill(element, html("p.ji-why", {}, error.message)),
  );
  return { element, chosen: () => [...element.querySelectorAll("input:checked")].map((x) => x.value) };
}

/**
 * @param {import("./store.js").Store} store
 * @returns {{element: HTMLElement, update: () => void}}
 */
function runControls(store) {
  const [targets, devices, task] = [targetPicker(store), devicePicker(store), new Task(store)];
  const measure = async (what) => {
    const result = await task.run(what, { ...targets.chosen().params(), devices: devices.chosen() });
    if (result) addMeasured(store, result);
  };
  const buttons = [
    button("Time", "Time each stage on the chosen devices", () => measure("time")),
    button("Profile", "Profile on the first chosen device", () => measure("profile")),
  ];
  const update = () => {
    targets.update();
    for (const control of [targets.element, ...buttons]) control.disabled = !targets.chosen();
  };
  return { element: html("div.ji-run-controls", {}, html("div", {}, targets.element, buttons), devices.element, task.element), update };
}

/**
 * @param {import("./store.js").Store} store
 * @returns {{element: HTMLElement, update: () => void}}
 */
export function runTab(store) {
  const { measured } = store.report;
  const pane = html("div.ji-result");
  const heading = html("h3");
  const picker = html("select", { "aria-label": "Result", onchange: () => show(picker.selectedIndex) });
  const title = ({ kind, name, device }) => `${kind === "timing" ? "Timing" : "Profile"} of ${name} on ${device}`;
  let known = 0;

  const show = (chosen) => {
    const result = measured[chosen];
    const options = measured.map((x, value) => html("option", { value }, title(x)));
    const notes = result.notes.map((note) => html("p.ji-run-note", {}, prose(note)));
    fill(heading, measured.length > 1 ? offer(picker, options, chosen) : title(result));
    fill(pane, heading, notes, result.kind === "timing" ? timingChart(result) : profileView(store, result));
  };
  const controls = store.canReplay ? runControls(store) : null;
  const whenEmpty = controls
    ? "`Time` measures each stage of a call, on one device or several. `Profile` finds the lines that spend the time. To run one box, select it in the graph."
    : "Timings and profiles that were measured before this was saved appear here. To measure, open the panel in the notebook that made it.";
  fill(pane, html("p.ji-empty", {}, prose(whenEmpty)));
  const update = () => {
    controls?.update();
    if (measured.length > known) show((known = measured.length) - 1);
  };
  return { element: html("div.ji-run", {}, controls?.element, pane), update };
}
