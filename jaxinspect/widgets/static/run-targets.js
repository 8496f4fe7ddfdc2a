/** What the Run tab can time: a function, an accelerated subcall, or the selected box. */

import { offer } from "./controls.js";
import { html } from "./dom.js";
import { nodesOf } from "./nodes.js";
import { instanceLabel } from "./search.js";

/** @typedef {{key: string, group: string, label: string, params: () => object}} Target */

/**
 * @param {import("./store.js").Store} store
 * @returns {Target[]}
 */
function targetsOf(store) {
  const { report, trace, item, side, graph } = store;
  const outermost = (x) => (x?.parent ? outermost(x.parent) : x);
  const where = (x) => (x.at && !report.isProgram ? `${x.name}, ${x.at.label}` : x.name);
  const isFunction = (x) => x.id >= 0 && !x.parent && x.hasGraph && !x.error && x.kind !== "accelerate";
  const traces = report.isProgram ? [trace] : report.traces.filter(isFunction);
  const namesakes = Map.groupBy(traces, where);
  const numbered = (x) => (namesakes.get(where(x)).length > 1 ? `${where(x)}, trace ${x.id}` : where(x));
  const subcalls = report.callbacks.filter((x) => x.kind === "accelerate");
  const typed = (x) => (subcalls.some((y) => y !== x && where(y) === where(x)) ? `${x.name}(${x.operands.join(", ")}) on ${x.device}, ${x.at?.label ?? ""}` : where(x));
  const name = item?.size && (side === "backward" ? "∂ " : "") + instanceLabel(item);
  const hasNodes = name && nodesOf(graph, item, side).length > 0;
  return [
    hasNodes && { key: "box", group: "Selected box", label: name, params: () => ({ trace: trace.id, call: store.call, name, nodes: nodesOf(graph, item, side) }) },
    traces.map((x) => ({ key: `trace ${x.id}`, group: "Functions", label: numbered(x), params: () => ({ trace: x.id, call: store.callOf(x) }) })),
    subcalls.map((x) => ({ key: `callback ${x.id}`, group: "Subcalls", label: typed(x), params: () => ({ callback: x.id, call: store.callOf(outermost(x.trace)) }) })),
  ].flat().filter(Boolean);
}

/** @param {import("./store.js").Store} store */
function selectedKeys({ focus, callback, trace }) {
  let outermost = trace;
  while (outermost?.parent) outermost = outermost.parent;
  return [focus === "callback" && `callback ${callback.id}`, focus === "item" && "box", `trace ${outermost?.id}`];
}

/**
 * It takes up what was selected in other tabs. A click on a row of results does not move it.
 * @param {import("./store.js").Store} store
 * @returns {{element: HTMLSelectElement, update: () => void, chosen: () => ?Target}}
 */
export function targetPicker(store) {
  const element = html("select", { "aria-label": "What to run" });
  let [targets, wasAway] = [[], true];
  store.subscribe(() => (wasAway ||= store.tab !== "Run"));
  const update = () => {
    const wanted = [!wasAway && element.value, ...selectedKeys(store)];
    [targets, wasAway] = [targetsOf(store), false];
    const groups = [...Map.groupBy(targets, (x) => x.group)];
    const options = groups.map(([label, members]) => html("optgroup", { label }, members.map((x) => html("option", { value: x.key }, x.label))));
    if (!options.length) options.push(html("option", { value: "" }, "No call in this recording can be run again"));
    offer(element, options, wanted.find((key) => targets.some((x) => x.key === key)) ?? targets[0]?.key ?? "");
  };
  return { element, update, chosen: () => targets.find((x) => x.key === element.value) };
}
