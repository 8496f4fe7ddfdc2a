/** A profile: its totals, its phases, and its time from lines down to HLO. */

import { button, fill, html, link } from "./dom.js";
import { boxOfNode, inUsersTerms } from "./nodes.js";
import { hloView } from "./run-hlo.js";
import { rooflineView } from "./run-roofline.js";
import { PROFILE_ROWS, profileTable } from "./run-table.js";
import { flopCount, percentOf, preciseTime, widthOf } from "./run-units.js";

/** @param {any} profile */
function profileTotals({ run, compile, flops, bytes, peak }) {
  const counted = "XLA's count, which takes a loop's body once";
  const totals = [
    ["a run", preciseTime(run), "The median, with the profiler off"],
    ["to compile", preciseTime(compile)],
    ["FLOPs", flops && flopCount(flops), counted],
    ["read and written", bytes, counted],
    ["peak memory", peak, "Arguments, results and temporaries, as XLA laid them out"],
  ];
  return html("div.ji-totals", {}, totals.map(([name, value, title]) => value && html("div", { title }, html("b", {}, value), html("span.ji-quiet", {}, name))));
}

/** @param {any} profile */
function phaseSummary({ phases, unattributed, total }) {
  const parts = [...["forward", "tangent", "backward"].filter((x) => x in phases).map((x) => [x, phases[x]]), ["unattributed", unattributed]];
  const bar = parts.map(([name, seconds]) => seconds > 0 && html(`span.ji-fill.${name}`, { style: { width: widthOf(seconds, total) } }));
  const key = parts.map(([name, seconds]) => html("span", {}, html(`span.ji-fill.${name}`), `${name} ${percentOf(seconds, total)}`));
  return html("div.ji-phases", {}, html("div.ji-stage", {}, bar), html("div", {}, key, html("span.ji-quiet", {}, `of ${preciseTime(total)} in operations`)));
}

/** @param {any} profile */
function saveTrace({ perfetto, name }) {
  const href = URL.createObjectURL(new Blob([perfetto], { type: "application/json" }));
  html("a", { href, download: `${name}.trace.json` }).click();
  URL.revokeObjectURL(href);
}

/**
 * @param {import("./store.js").Store} store
 * @param {any} profile
 */
export function colourByTime(store, profile) {
  const legend = `Time on ${profile.device}. Fused operations split theirs.`;
  store.addColouring(profile.trace, { name: "time", legend, nodes: profile.byNode, combine: "sum", format: preciseTime });
}

/**
 * @param {import("./store.js").Store} store
 * @param {any} profile
 * @returns {import("./dom.js").Child}
 */
export function profileView(store, profile) {
  const trace = store.report.traces.find((x) => x.id === profile.trace);
  const content = html("div.ji-profile-content");
  let hloLine = profile.operations[0]?.line ?? 0;

  /** @param {string} [label] Of a box around the node, to select instead. */
  const selectNode = async (node, label) => {
    if (!trace || node === null) return;
    await store.revealNode(trace, node, "Run");
    const [smallest, side] = (store.graph && boxOfNode(store.graph, node)) ?? [];
    let box = smallest;
    while (label && box && box.label !== label && box.caption !== label) box = box.parent;
    if (box?.parent) store.reveal(inUsersTerms(box), label ? "forward" : side, "Run");
  };
  const show = (view) => {
    const selectRow = (row) => {
      hloLine = row.line ?? profile.operations.find((x) => x.nodes.includes(row.node))?.line ?? hloLine;
      selectNode(row.node, view === "Boxes" && row.name);
    };
    if (view === "Limits") fill(content, rooflineView(store, profile.roofline, selectNode));
    else fill(content, view === "HLO" ? hloView(profile, hloLine, selectNode) : profileTable(profile, view, selectRow));
    for (const choice of views) choice.setAttribute("aria-pressed", choice.textContent === view);
  };
  const views = [...Object.keys(PROFILE_ROWS), ...(profile.roofline ? ["Limits"] : []), "HLO"].map((view) => button(view, view, () => show(view)));
  const showOnGraph = () => {
    colourByTime(store, profile);
    store.selectTrace(trace, { tab: "Graph", item: trace === store.trace ? store.item : null, focus: trace === store.trace ? store.focus : "trace" });
  };
  const actions = [trace && link("Show on the graph", showOnGraph), link("Save for Perfetto", () => saveTrace(profile))];
  show("Lines");
  return [profileTotals(profile), phaseSummary(profile), html("div.ji-views", {}, html("div", {}, views), html("span", {}, actions)), content];
}
