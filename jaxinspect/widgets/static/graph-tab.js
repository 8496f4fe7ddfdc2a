/** The Graph tab: the way back up, the search, and the canvas. */

import { Canvas } from "./canvas.js";
import { colourPicker } from "./colour-picker.js";
import { lineage } from "./data.js";
import { debugBar } from "./debug-bar.js";
import { button, fill, html, link, prose } from "./dom.js";
import { SEVERITY_SIGNS } from "./findings-tab.js";
import { instanceLabel, searchBox } from "./search.js";

/**
 * Chooses among the instances of a repeat, keeping the same depth open where the other has it.
 * @param {import("./store.js").Store} store
 * @param {import("./data.js").Box} instance
 */
function instancePicker(store, instance) {
  const siblings = instance.parent.children;
  const below = lineage(store.opened).slice(lineage(instance).length);
  const onchange = (event) => {
    const start = siblings[event.target.selectedIndex];
    store.open(below.reduce((box, step) => box.children[step.parent.children.indexOf(step)] ?? box, start));
  };
  const options = siblings.map((box) => html("option", { selected: box === instance }, instanceLabel(box)));
  return html("select", { "aria-label": `Instance of ${instance.parent.label}`, onchange }, options);
}

/** @param {import("./store.js").Store} store */
function breadcrumbs(store) {
  const path = lineage(store.opened);
  const crumb = (box) => {
    if (box.parent?.kind === "repeat") return instancePicker(store, box);
    if (box === store.opened) return html("b", { "aria-current": "true" }, box.label);
    const instance = path[path.indexOf(box) + 1];
    return link(box.label, () => store.open(box.kind === "repeat" ? instance : box));
  };
  const up = button("↑", "Close this box", () => store.close());
  up.disabled = path.length === 1;
  return [up, path.map((box, index) => [index > 0 && html("span.ji-quiet", {}, "›"), crumb(box)])];
}

/** @param {import("./store.js").Store} store */
function whyNoGraph({ trace, graphStatus }) {
  if (!trace) return "A graph appears here for each function that runs under jit, grad, vmap or another transformation.";
  return graphStatus || trace.note || "This trace has no graph.";
}

/** @param {import("./store.js").Store} store Names the finding that is drawn. */
function findingBanner(store) {
  const name = link("", () => store.selectFinding(store.finding));
  const hide = link("Hide", () => store.set({ finding: null, focus: store.item ? "item" : "trace" }));
  const element = html("p.ji-shown-finding", {}, name, hide);
  const update = () => {
    element.hidden = !store.finding || store.finding.trace !== store.trace;
    if (store.finding) fill(name, `${SEVERITY_SIGNS[store.finding.severity]} `, prose(store.finding.title));
  };
  return { element, update };
}

/**
 * @param {import("./store.js").Store} store
 * @returns {{element: HTMLElement, update: () => void}}
 */
export function graphTab(store) {
  const canvas = new Canvas(store);
  const crumbs = html("nav.ji-crumbs", { "aria-label": "Open boxes" });
  const picker = colourPicker(store);
  const debug = debugBar(store);
  canvas.element.append(picker.status);
  const details = button("Details", "Hide or show the details", () => store.set({ showsDetails: !store.showsDetails }));
  const footer = html("div.ji-graph-foot", {}, canvas.zoomButtons, canvas.legend, picker.element, details);
  const toolbar = html("div.ji-toolbar", {}, crumbs, searchBox(store, () => canvas.element.focus()), debug.toggle);
  const notice = html("p.ji-notice", { role: "status" });
  const banner = findingBanner(store);
  const empty = html("p.ji-empty");
  let shown;

  const update = () => {
    const { graph, opened } = store;
    const isBlank = !graph?.root.children.length;
    toolbar.hidden = canvas.element.hidden = footer.hidden = isBlank;
    details.setAttribute("aria-pressed", store.showsDetails);
    empty.hidden = !isBlank;
    banner.update();
    debug.update();
    fill(notice, graph?.notes.map((note) => `${note}. `)).hidden = !graph?.notes.length;
    if (isBlank) return void fill(empty, graph ? "This function did no JAX operations." : whyNoGraph(store));
    if (opened !== shown) fill(crumbs, breadcrumbs(store));
    shown = opened;
    picker.update();
    canvas.update();
  };
  return { element: html("div.ji-graph", { onkeydown: debug.press }, toolbar, debug.element, notice, banner.element, canvas.element, footer, empty), update };
}
