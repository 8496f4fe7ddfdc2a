/** The Sharding tab: the mesh, where each argument and result lies on it, and the collectives. */

import { placesOf } from "./data.js";
import { button, counted, fill, html, link, prose } from "./dom.js";
import { layoutGlyph, meshPicture } from "./sharding-layout.js";
import { tableTab } from "./table.js";
import { Task } from "./task.js";

const SHARDING_VIEWS = { Collectives: "collectives", Arguments: "arguments", Results: "results" };

/**
 * @param {any} store
 * @param {any} data
 * @param {(row: any) => void} choose
 * @param {() => any} chosen
 */
function collectiveTable(store, data, choose, chosen) {
  const places = placesOf(data);
  /** @param {any} row */
  const where = (row) => [
    html("div", {}, html("span.ji-quiet", {}, places[row.at]?.label ?? "no line"), " ", html("code", {}, row.text)),
    html("div", {}, row.names && [html("code.ji-path", {}, row.names), " "], html("code.ji-quiet", {}, row.change)),
  ];
  /** @param {any} row */
  const what = (row) => [html("b", {}, row.kind), html("div.ji-quiet", {}, `over ${row.axes.join(", ") || "?"}, ${row.phase}`)];
  return tableTab(store, {
    rows: data.collectives,
    columns: () => [
      { heading: "Collective", style: "name", cell: what },
      { heading: "Bytes", style: "number", cell: (x) => x.size },
      { heading: "Arrays", style: "number", cell: (x) => x.times },
      { heading: "Line, and the layouts on both sides", style: "wide", cell: where },
    ],
    select: choose,
    isSelected: (row) => row === chosen(),
    isRelated: (row) => Boolean(store.item?.at) && places[row.at]?.label === store.item.at.label,
    whenEmpty: "No data passes between devices.",
  });
}

/**
 * @param {any} store
 * @param {any} data
 * @param {any[]} rows
 * @param {(row: any) => void} choose
 * @param {() => any} chosen
 */
function layoutTable(store, data, rows, choose, chosen) {
  /** @param {any} row */
  const layoutCell = (row) => {
    const layout = data.layouts[row.layout];
    return layout && [layoutGlyph(data, layout), html("code", {}, layout.text), layout.isReplicated && html("span.ji-badge", {}, "replicated")];
  };
  return tableTab(store, {
    rows,
    columns: () => [
      { heading: "Array", style: "name", cell: (x) => [html("b", { title: x.name }, x.short), html("div", {}, html("code.ji-quiet", {}, x.type))] },
      { heading: "Layout", style: "wide ji-layout", cell: layoutCell },
      { heading: "Each device", style: "number", cell: (x) => x.size },
      { heading: "Whole", style: "number", cell: (x) => x.whole },
    ],
    select: choose,
    isSelected: (row) => row === chosen(),
    isRelated: () => false,
    whenEmpty: "It has no such arrays.",
  });
}

/**
 * The mesh with one array on it. For a collective, the array before it and after it.
 * @param {any} data
 * @param {any} row
 */
function meshFigures(data, row) {
  /** @type {[string, any][]} */
  const arrays = row?.before ? [["Before", row.before], ["After", row.after]] : [[row?.name, row]];
  const known = arrays.filter(([, array]) => array && array.layout !== null);
  if (!known.length) return html("figure", {}, html("figcaption", {}, counted(data.devices.length, "device")), meshPicture(data));
  return known.map(([name, array]) => {
    const caption = [html("b", {}, name), " ", html("code", {}, array.type), html("span.ji-quiet", {}, ` ${array.size} each`)];
    return html("figure", {}, html("figcaption", {}, caption), meshPicture(data, array));
  });
}

/**
 * @param {any} store
 * @param {any} data One compiled program.
 * @returns {{element: HTMLElement, update: () => void}}
 */
function shardingView(store, data) {
  /** @type {Record<string, any>} */
  const chosen = Object.fromEntries(Object.values(SHARDING_VIEWS).map((key) => [key, data[key][0]]));
  let view = data.collectives.length ? "collectives" : "arguments";
  /** @param {any} row */
  const choose = (row) => {
    chosen[view] = row;
    if (typeof row.node === "number") store.revealNode(store.trace, row.node, "Sharding");
    update();
  };
  /** @type {Record<string, {element: HTMLElement, update: () => void}>} */
  const tables = {
    collectives: collectiveTable(store, data, choose, () => chosen.collectives),
    arguments: layoutTable(store, data, data.arguments, choose, () => chosen.arguments),
    results: layoutTable(store, data, data.results, choose, () => chosen.results),
  };
  const switches = Object.entries(SHARDING_VIEWS).map(([name, key]) => {
    const show = () => {
      view = key;
      update();
    };
    return { key, element: button(name, name, show) };
  });
  const onGraph = link("Show on the graph", () => store.revealNode(store.trace, chosen.collectives.node));
  const bar = html("div.ji-toolbar", {}, html("div.ji-group-of-buttons", {}, switches.map((x) => x.element)), onGraph);
  const figures = html("div.ji-meshes");
  const notes = data.notes.map((/** @type {string} */ note) => html("p.ji-notice", {}, prose(note)));
  const summary = html("p.ji-sharding-summary", {}, data.summary);
  const element = html("div.ji-sharding");
  let drawn = {};

  const update = () => {
    for (const x of switches) x.element.setAttribute("aria-pressed", String(x.key === view));
    onGraph.hidden = view !== "collectives" || typeof chosen.collectives?.node !== "number";
    if (drawn !== chosen[view]) fill(figures, meshFigures(data, (drawn = chosen[view])));
    fill(element, summary, notes, data.mesh.length > 0 && figures, bar, tables[view].element);
    tables[view].update();
  };
  return { element, update };
}

/**
 * @param {any} store
 * @returns {{element: HTMLElement, update: () => void}}
 */
export function shardingTab(store) {
  const task = new Task(store);
  const views = new Map();
  const compile = async () => {
    const { trace, call } = store;
    const answer = await task.run("sharding", { trace: trace.id, call });
    if (answer) store.report.sharding[trace.id] = answer;
    store.set({});
  };
  const start = button("Compile, and list its collectives", "List collectives", compile);
  const element = html("div.ji-sharding");

  const update = () => {
    const { sharding, traces } = store.report;
    const data = sharding[store.trace?.id];
    if (data && !views.has(data)) views.set(data, shardingView(store, data));
    if (data) {
      fill(element, views.get(data).element);
      return views.get(data).update();
    }
    const others = traces.filter((/** @type {any} */ x) => x.id in sharding);
    const links = others.map((/** @type {any} */ x) => html("p", {}, link(`Show those of ${x.kind} ${x.name}`, () => store.selectTrace(x))));
    const why = html("p", {}, "Only the compiler knows what passes between devices. Nothing is run.");
    return fill(element, html("div.ji-empty", {}, store.canReplay && store.trace && [why, start, task.element], links));
  };
  return { element, update };
}
