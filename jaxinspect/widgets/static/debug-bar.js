/** The debugger's buttons and keys, and the description of where it stands. */

import { IndexInput } from "./controls.js";
import { lineage, placesOf } from "./data.js";
import { detailsHeading, linkedSource, section } from "./details-parts.js";
import { button, fill, html, link, prose } from "./dom.js";
import { boxOfNode, inUsersTerms, nodesOf } from "./nodes.js";
import { Task } from "./task.js";

/** Each command, its words, and its key, which is pdb's where pdb has one. */
const MOVES = [
  ["back", "Back", "p"],
  ["step", "Step", "n"],
  ["step_into", "Into", "s"],
  ["step_out", "Out", "r"],
  ["resume", "Resume", "c"],
];
const AT_NAN = "a NaN";

/**
 * @param {import("./data.js").Graph} graph
 * @param {Record<string, any>} stop
 * @returns {?[import("./data.js").Box, string]} The box for what is next to run: on a line, its first call.
 */
function boxOfStop(graph, { nodes, isEquation, at }) {
  const found = nodes.map((node) => boxOfNode(graph, node)).find(Boolean);
  if (!found || isEquation) return found;
  const [box, side] = found;
  const isOnLine = (x) => x.parent && x.at?.label === at?.label && x.label !== at?.function && nodesOf(graph, x, side)[0] >= nodes[0];
  return [lineage(box).find(isOnLine) ?? inUsersTerms(box), side];
}

/**
 * @param {import("./store.js").Store} store
 * @param {Record<string, any>} state As the kernel sends it.
 * @param {boolean} [hasMoved]
 */
export function showStop(store, state, hasMoved = true) {
  const stack = state.stack.map((index) => placesOf(state)[index]);
  const stop = { ...state, stack, at: stack.at(-1), trace: store.trace };
  if (!hasMoved) return store.set({ stop });
  const [item, side] = boxOfStop(store.graph, stop) ?? [null, "forward"];
  const isOutside = item && store.opened !== store.graph.root && !stop.isEquation && stack.length === 1;
  if (isOutside || !item) store.opened = store.graph.root;
  Object.assign(store, { stop, item, side, opened: item ? store.viewOf(item) : store.opened, focus: "stop", showsValues: true });
  store.setSteps(Object.fromEntries(stop.loops.map(({ node, step }) => [node, step])));
}

/**
 * @param {import("./store.js").Store} store
 * @param {?HTMLElement} value
 */
export function stopDetails(store, value) {
  const { nodes, at, phase, reason, rows, stack, notes } = store.stop;
  if ((store.stop.call ?? null) !== store.call) return html("p.ji-empty", {}, "The debugger follows the chosen step in the Graph tab.");
  const row = ({ name, node, type, text }) => {
    const label = node === null ? name : link(name, () => store.revealNode(store.trace, node));
    return html("div.ji-sample", {}, html("code.ji-path", {}, label), " ", html("code.ji-quiet", {}, type), html("div", {}, html("code", {}, text)));
  };
  const callers = stack.slice(0, -1).reverse();
  return [
    nodes.length ? detailsHeading(at?.function ?? store.graph.name, "paused in", `${phase} pass${reason && ` · stopped at ${reason}`}`) : detailsHeading(store.graph.name, "finished", ""),
    section("Source", linkedSource(store, at)),
    [...Map.groupBy(rows, (x) => x.role)].map(([role, group]) => section(role, group.map(row))),
    notes.map((note) => html("p.ji-notice", {}, prose(note))),
    value,
    section("Called from", callers.map((place) => html("div.ji-quiet", {}, `${place.label}, in ${place.function}`))),
  ];
}

/**
 * @param {import("./store.js").Store} store
 * @returns {{toggle: HTMLElement, element: HTMLElement, press: (event: KeyboardEvent) => void, update: () => void}}
 */
export function debugBar(store) {
  const task = new Task(store);
  const by = html("select", { "aria-label": "Step by" }, ["line", "equation"].map((value) => html("option", { value }, `by ${value}`)));
  let queue = Promise.resolve();
  // In turn, so that a key held down loses no step.
  const send = (command, params = {}) => {
    const [{ trace, call }, unit] = [store, by.value];
    queue = queue.then(async () => {
      const state = await task.run("debug", { trace: trace.id, call, command, by: unit, ...params });
      if (state && trace === store.trace) showStop(store, { ...state, call }, !["break_at", "clear", "follow"].includes(command));
    });
  };
  const isOn = () => store.stop?.trace === store.trace;
  const breakHere = () => {
    const { item, side, graph } = store;
    const [node] = item?.children ? nodesOf(graph, item, side) : [];
    if (node === undefined) return;
    const point = store.stop.breakpoints.find((x) => x.nodes.includes(node));
    if (point) send("clear", { serial: point.serial });
    else send("break_at", { at: { node } });
  };

  const moves = MOVES.map(([command, words, key]) => button(words, `${words} (${key})`, () => send(command)));
  const here = button("this box", "Break at the selected box (b)", breakHere);
  const atNaN = button("a NaN", "Break at a NaN", () => send("break_at", { at: { when: "nan" } }));
  const atLine = button("its line", "Break at the selected box's line", () => send("break_at", { at: { line: store.item.at.label } }));
  const restart = button("Restart", "Restart", () => send("restart"));
  const breaks = html("div.ji-group-of-buttons", {}, "Break at", here, atLine, atNaN);
  const moving = html("div.ji-group-of-buttons", {}, moves, restart);
  const controls = html("div.ji-controls");
  const stepInput = new IndexInput();
  const toggle = button("Debug", "Debug", () => (isOn() ? store.set({ stop: null, focus: store.item ? "item" : "trace" }) : send("where")));
  let [shown, followed] = [null, null];

  const update = () => {
    const stop = isOn() ? store.stop : null;
    toggle.hidden = !store.canReplay;
    toggle.setAttribute("aria-pressed", Boolean(stop));
    controls.hidden = !stop;
    if (!stop) return;
    const isBehind = (stop.call ?? null) !== store.call;
    if (isBehind && followed !== store.call) send("follow");
    followed = isBehind ? store.call : null;
    // Not `disabled`, which would drop the focus, and with it the keys.
    moves.forEach((move, index) => move.setAttribute("aria-disabled", index ? !stop.nodes.length : !stop.canGoBack));
    here.disabled = !store.item?.children;
    atLine.disabled = !store.item?.at;
    atNaN.disabled = stop.breakpoints.some((x) => x.text === AT_NAN);
    if (stop === shown) return;
    shown = stop;
    const loop = stop.loops.at(-1);
    // The second half of a double click lands on the chip that has moved into the first one's place.
    const chips = stop.breakpoints.map(({ text, serial }) => button(`● ${text} ✕`, `Remove the breakpoint at ${text}`, (event) => event.detail < 2 && send("clear", { serial })));
    const step = loop && stepInput.show(`In ${loop.name}, step`, loop.step, loop.count, (step) => send("go_to_step", { step }));
    fill(controls, moving, by, step, breaks, chips);
  };

  const press = (event) => {
    if (!isOn() || event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
    const move = MOVES.find(([, , key]) => key === event.key);
    if (move) send(move[0]);
    else if (event.key === "b") breakHere();
    else return;
    event.preventDefault();
    event.stopPropagation();
  };
  return { toggle, element: html("div.ji-debug", {}, controls, task.element), press, update };
}
