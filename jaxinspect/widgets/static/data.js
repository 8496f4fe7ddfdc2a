/** What Python sends, with its indices turned into references. */

/**
 * @typedef {{text: string, shardedText: string, shape: (number|string)[], bytes: string, sharding: ?string, parts: number[]}} Type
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

const MOST_LISTED = 16;

/**
 * @param {{lengths: number[], ids: number[]}} column
 * @returns {number[][]} The ids of the values in each row.
 */
function listsOf({ lengths, ids }) {
  let end = 0;
  return lengths.map((length) => ids.slice(end, (end += length)));
}

/**
 * @param {{id: number[], type: number[], names: Record<number, string>}} columns
 * @returns {Record<number, [string, number]>} By id, each value's name and the index of its type.
 */
function valuesOf({ id, type, names }) {
  return Object.fromEntries(id.map((x, row) => [x, [names[x] ?? `v${x}`, type[row]]]));
}

/**
 * @param {any} data
 * @returns {Box[]} Each comes before those inside it.
 */
function boxesOf(data) {
  const { label, caption, kind, op, path, childCount, at, first, last, twins, callbacks } = data.boxes;
  const places = placesOf(data);
  const listing = (ids) => [ids.length, ...ids.slice(0, MOST_LISTED)];
  const [inputs, outputs] = [data.boxes.inputs, data.boxes.outputs].map((x) => listsOf(x).map(listing));
  const vacancies = [];
  const boxes = label.map((_, row) => {
    const box = {
      label: label[row],
      caption: caption[row],
      kind: kind[row],
      op: op[row],
      path: path[row] || null,
      at: places[at[row]] ?? null,
      first: first[row],
      size: last[row] - first[row] + 1,
      inputs: inputs[row],
      outputs: outputs[row],
      parent: vacancies.pop() ?? null,
      children: [],
      twin: null,
    };
    box.parent?.children.push(box);
    for (let child = 0; child < childCount[row]; child++) vacancies.push(box);
    return box;
  });
  for (const [row, twin] of twins) boxes[row].twin = boxes[twin] ?? null;
  for (const [row, callback, operands] of callbacks) Object.assign(boxes[row], { callback, operands });
  const portOf = ([label, caption, kind, ...values]) => ({ label, caption, kind, values });
  for (const [row, drawing, isMirrored, inside, frames, ports] of data.views) {
    boxes[row].view = { drawing, isMirrored, frames, items: [...inside, ...ports.map(portOf)] };
  }
  return boxes;
}

export class Graph {
  /**
   * @param {any} data
   * @param {{markup: string, width: number, height: number}[]} drawings
   */
  constructor(data, drawings) {
    Object.assign(this, data, { drawings });
    this.boxes = boxesOf(data);
    this.values = valuesOf(data.values);
    const { operations, operation, inputs, outputs } = data.equations;
    const [operands, results] = [listsOf(inputs), listsOf(outputs)];
    this.equations = operation.map((x, node) => ({ operation: operations[x], inputs: operands[node], outputs: results[node] }));
    /** @type {Box} */
    this.root = this.boxes[0];
    this.primalOf = new Map(this.backward.map((node, index) => [node, this.primals[index]]));
  }

  /**
   * @param {number} node
   * @returns {string} As a `Node` prints in Python.
   */
  equationText(node) {
    const { operation, inputs, outputs } = this.equations[node];
    const typed = (id) => `${this.values[id][0]}:${this.types[this.values[id][1]].shardedText}`;
    return [outputs.map(typed).join(" ") || "_", "=", operation, ...inputs.map((id) => this.values[id][0])].join(" ");
  }

  /**
   * @param {number[]} listing A count, then the ids of the first few values.
   * @returns {Tensors}
   */
  tensors([count, ...ids]) {
    const shown = ids.map((id) => [this.values[id][0], this.types[this.values[id][1]]]);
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
