/** What Python sends, with its indices turned into references. */

/**
 * @typedef {{text: string, shape: (number|string)[], bytes: string, sharding: ?string, parts: number[]}} Type
 * @typedef {{label: string, function: string, line: number, lines: Record<number, string[][]>}} Place
 * @typedef {{count: number, shown: [string, Type][]}} Tensors
 * @typedef {{id: number, name: string, kind: string, parent: ?Trace, at: ?Place} & Record<string, any>} Trace
 * @typedef {{id: number, cache: string, name: string, trace: ?Trace, at: ?Place} & Record<string, any>} Entry
 * @typedef {{id: number, name: string, kind: string, trace: ?Trace, at: ?Place} & Record<string, any>} Callback
 * @typedef {{label: string, caption: string, kind: string, parent: ?Box, children: Box[]} & Record<string, any>} Box
 * @typedef {{kind: string, severity: string, title: string, at: ?Place, trace: ?Trace, node: ?number, path: number[]} & Record<string, any>} Finding
 * @typedef {{label: string, caption: string, kind: string, values: number[]}} Port
 * @typedef {{traces: Trace[], entries: Entry[], callbacks: Callback[], graphs: Map<number, Graph>} & Record<string, any>} Report
 */

/**
 * @param {any} data
 * @returns {Place[]}
 */
export function placesOf(data) {
  return data.places.map((place) => ({ ...place, lines: data.sources[place.file] }));
}

export class Graph {
  /**
   * @param {any} data
   * @param {{markup: string, width: number, height: number}[]} drawings
   */
  constructor(data, drawings) {
    const places = placesOf(data);
    Object.assign(this, data, { drawings });
    for (const box of this.boxes) {
      box.at = places[box.at] ?? null;
      box.parent = this.boxes[box.parent] ?? null;
      box.twin = this.boxes[box.twin] ?? null;
      box.children = [];
      box.parent?.children.push(box);
    }
    /** @type {Box} */
    this.root = this.boxes[0];
    this.primalOf = new Map(this.backward.map((node, index) => [node, this.primals[index]]));
  }

  /**
   * @param {number[]} listing A count, then the indices of the first few values.
   * @returns {Tensors}
   */
  tensors([count, ...indices]) {
    const shown = indices.map((index) => [this.values[index][0], this.types[this.values[index][1]]]);
    return { count, shown };
  }

  /**
   * @param {Box} box
   * @returns {(Box | Port)[]} What is drawn when `box` is open, in the drawing's order.
   */
  itemsOf(box) {
    return box.view.items.map((item) => (typeof item === "number" ? this.boxes[item] : item));
  }
}

/**
 * @param {any} data
 * @returns {[number, Graph][]}
 */
export function graphsOf(data) {
  return Object.entries(data.graphs).map(([id, graph]) => [Number(id), new Graph(graph, data.drawings)]);
}

/**
 * @param {any} data
 * @param {Trace[]} traces
 * @returns {Finding[]}
 */
export function findingsOf(data, traces) {
  const places = placesOf(data);
  return data.findings.map((finding) => ({
    ...finding,
    at: places[finding.at] ?? null,
    trace: traces.find((trace) => trace.id === finding.trace) ?? null,
    libraryLines: finding.libraryLines.map((place) => places[place]),
    related: finding.related.map(([part, place]) => [part, places[place]]),
  }));
}

/**
 * @param {any} data
 * @returns {Report}
 */
export function reportOf(data) {
  const places = placesOf(data);
  const traces = new Map(data.traces.map((trace) => [trace.id, trace]));
  const entries = new Map(data.entries.map((entry) => [entry.id, entry]));
  for (const row of [...data.traces, ...data.entries, ...data.callbacks]) {
    for (const key of ["at", "errorAt"]) row[key] = places[row[key]] ?? null;
    for (const key of ["trace", "parent"]) row[key] = traces.get(row[key]) ?? null;
    row.previous = entries.get(row.previous) ?? null;
    for (const tensors of [row.arguments, row.results].filter(Boolean)) {
      tensors.shown = tensors.shown.map(([path, type]) => [path, data.types[type]]);
    }
  }
  data.diagnosis.findings = findingsOf(data.diagnosis, data.traces);
  return { ...data, main: traces.get(data.main) ?? null, graphs: new Map(graphsOf(data)) };
}

/**
 * @param {Box} box
 * @returns {Box[]} From the root down to `box`.
 */
export function lineage(box) {
  return box.parent ? [...lineage(box.parent), box] : [box];
}

/**
 * @param {?Place} a
 * @param {?Place} b
 */
export function isSameLine(a, b) {
  return Boolean(a && b) && a.label === b.label;
}

/**
 * @param {Box | Port} box
 * @param {Callback} callback
 */
export function drawsCallback(box, callback) {
  return box.callback === callback.name && isSameLine(box.at, callback.at);
}

/**
 * One line can bind a callback at several types, each with a box of its own.
 * @param {Box} box One that draws it.
 * @param {Callback} callback
 */
export function hasTypesOf(box, { operands }) {
  return String(box.operands.slice(box.operands.length - operands.length)) === String(operands);
}
