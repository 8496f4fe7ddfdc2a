/** The one selection that all tabs share, and every way of changing it. */

import { drawsCallback, findingsOf, graphsOf, hasTypesOf, isSameLine, lineage } from "./data.js";
import { boxOfNode, inUsersTerms } from "./nodes.js";

export class Store {
  /**
   * @param {import("./data.js").Report} report
   * @param {?import("./kernel.js").Ask} ask Asks the kernel. A page has none.
   */
  constructor(report, ask) {
    this.report = report;
    this.ask = ask;
    /** Whether the kernel has stopped or restarted since. Each request then fails at once. */
    this.isCutOff = false;
    this.listeners = [];
    this.tab = report.firstTab ?? (report.main ? "Graph" : report.callbacks.length ? "Callbacks" : "Caches");
    this.showsInternal = false;
    this.trace = report.main;
    /** The box whose inside is drawn. */
    this.opened = this.graph?.root ?? null;
    /** Why the trace's graph is not at hand. */
    this.graphStatus = "";
    /** The selected box or port, cache entry and callback. `focus` says which was chosen. */
    this.item = this.entry = this.callback = null;
    this.focus = "trace";
    /** @type {?import("./timeline-data.js").TimeRow} The selected row of the Timeline tab. */
    this.timeRow = null;
    /** In the mirrored view, the side on which the item was chosen. */
    this.side = "forward";
    /** The finding that is drawn on the graph. It stays while its boxes are explored. */
    this.finding = null;
    /** Where the debugger stands, while its buttons are shown. */
    this.stop = null;
    this.showsDetails = true;
    this.showsValues = false;
    /** The chosen call of each trace, which the panel calls its step, and the steps of the loops inside that. */
    this.callByTrace = new Map();
    this.stepsByTrace = new Map();
    this.colourBy = "phase";
    this.colouringsByTrace = new Map();
  }

  /** Whether there is a kernel, and the arrays are in it. */
  get canReplay() {
    return Boolean(this.ask) && this.report.hasKernel;
  }

  /** @returns {any} The `count` of the selected function's calls, if it ran more than once. */
  get series() {
    return this.report.series[this.trace?.id];
  }

  /** @returns {?number} The call of the selected trace that all values are from. Null if there is no choice. */
  get call() {
    return this.callOf(this.trace);
  }

  /**
   * @param {?import("./data.js").Trace} trace
   * @returns {?number}
   */
  callOf(trace) {
    const series = this.report.series[trace?.id];
    return series ? (this.callByTrace.get(trace.id) ?? series.first) : null;
  }

  /**
   * Selects the trace that this call of the function ran, which is another if it had other shapes.
   * @param {any} trace
   * @param {number} call
   */
  async chooseCall(trace, call) {
    const { series, traces } = this.report;
    const isShared = Object.values(series).filter((x) => x.id === series[trace.id]?.id).length > 1;
    const choice = (this.latestChoice = {});
    const answer = isShared && this.canReplay && (await this.ask("traceAt", { trace: trace.id, call }).catch(() => null));
    if (choice !== this.latestChoice) return;
    const own = traces.find((x) => x.id === answer?.trace) ?? trace;
    this.callByTrace.set(own.id, call);
    // A finding's marks are those of its own step.
    const isLeft = this.finding?.trace === own && (this.finding.step ?? call) !== call;
    const also = isLeft ? { finding: null } : {};
    if (own !== this.trace) await this.selectTrace(own, also);
    else this.set({ ...also, focus: isLeft && this.focus === "finding" ? (this.item ? "item" : "trace") : this.focus });
  }

  /** @returns {Record<number, number>} The step whose values are shown, for each loop by its node. */
  get steps() {
    return this.stepsByTrace.get(this.trace?.id) ?? {};
  }

  /** @param {Record<number, number>} steps */
  setSteps(steps) {
    this.stepsByTrace.set(this.trace.id, { ...this.steps, ...steps });
    this.set({});
  }

  /** @returns {Map<string, import("./colouring.js").Colouring>} Those of the selected trace, by name. */
  get colourings() {
    return this.colouringsByTrace.get(this.trace?.id) ?? new Map();
  }

  /**
   * Adds a choice to "Colour by", or replaces the one of that name, and chooses it.
   * @param {number} traceId
   * @param {import("./colouring.js").Colouring} colouring
   */
  addColouring(traceId, colouring) {
    this.colouringsByTrace.set(traceId, new Map(this.colouringsByTrace.get(traceId)).set(colouring.name, colouring));
    this.set({ colourBy: colouring.name });
  }

  /** @returns {import("./data.js").Graph | undefined} */
  get graph() {
    return this.report.graphs.get(this.trace?.id);
  }

  /** @param {() => void} listener Called now, and after each change. */
  subscribe(listener) {
    this.listeners.push(listener);
    listener();
  }

  /** @param {Record<string, any>} changes */
  set(changes) {
    Object.assign(this, changes);
    for (const listener of this.listeners) listener();
  }

  /**
   * @param {?import("./data.js").Trace} trace
   * @param {Record<string, any>} [also]
   */
  async selectTrace(trace, also = {}) {
    const opened = trace === this.trace ? this.opened : (this.report.graphs.get(trace?.id)?.root ?? null);
    this.set({ trace, opened, item: null, entry: null, callback: null, focus: "trace", graphStatus: "", ...also });
    if (!trace?.hasGraph || this.graph) return;
    if (!this.ask) return this.set({ graphStatus: "This page holds only the first graphs of the recording." });
    this.set({ graphStatus: "Waiting for the kernel to draw this graph…" });
    try {
      for (const [id, graph] of graphsOf(await this.ask("graph", { trace: trace.id }))) this.report.graphs.set(id, graph);
      if (this.trace === trace) this.set({ opened: this.graph.root, graphStatus: "" });
    } catch (error) {
      if (this.trace === trace) this.set({ graphStatus: `This graph could not be drawn. ${error.message}` });
    }
  }

  /**
   * Selects its trace and its node too or, if it has no node, its line's outermost call.
   * @param {import("./data.js").Finding} finding
   * @param {string} [tab]
   */
  async selectFinding(finding, tab = this.tab) {
    if (finding.trace) {
      const { id } = finding.trace;
      if (finding.step !== null) this.callByTrace.set(id, finding.step);
      this.stepsByTrace.set(id, { ...this.stepsByTrace.get(id), ...finding.loopSteps });
    }
    await this.selectTrace(finding.trace ?? this.trace, { finding, focus: "finding", tab });
    if (this.finding !== finding || !this.graph || this.trace !== finding.trace) return;
    const onLine = this.graph.boxes.filter((x) => x.parent && isSameLine(x.at, finding.at));
    const outermost = onLine.findLast((x) => x.parent === onLine[0].parent);
    const [box, side] = boxOfNode(this.graph, finding.node) ?? [outermost, "forward"];
    if (box) this.set({ item: inUsersTerms(box), side, opened: this.viewOf(inUsersTerms(box)) });
  }

  /** @param {Record<string, any>} answer The kernel's, to Diagnose. */
  setDiagnosis(answer) {
    const diagnosis = { ...answer, findings: findingsOf(answer, this.report.traces) };
    Object.assign(this.report, { diagnosis, summary: diagnosis.summary });
    this.set({ finding: null, focus: this.focus === "finding" ? "trace" : this.focus });
    if (diagnosis.findings.length && this.tab === "Findings") this.selectFinding(diagnosis.findings[0]);
  }

  /** @param {import("./data.js").Entry} entry */
  selectEntry(entry) {
    return this.selectTrace(entry.trace, { entry, focus: "entry" });
  }

  /** @param {import("./data.js").Callback} callback */
  async selectCallback(callback) {
    await this.selectTrace(callback.trace, { callback, focus: "callback" });
    const boxes = this.graph?.boxes.filter((box) => drawsCallback(box, callback)) ?? [];
    const box = boxes.find((x) => hasTypesOf(x, callback)) ?? boxes[0];
    if (box && this.callback === callback) this.set({ item: box, opened: this.viewOf(box) });
  }

  /**
   * @param {import("./data.js").Trace} trace A stage of a program.
   * @returns {any} Its Python, or a `status` while there is none.
   */
  pythonOf({ id }) {
    const { python } = this.report;
    if (id in python) return python[id];
    const tooLarge = "This program is too large for a page to hold its Python. Call source() on it.";
    python[id] = { status: this.ask ? "Waiting for the kernel to write the Python…" : tooLarge };
    this.ask?.("python", { trace: id })
      .catch((error) => ({ error: error.message }))
      .then((answer) => {
        python[id] = answer;
        this.set({});
      });
    return python[id];
  }

  /**
   * @param {?(import("./data.js").Box | import("./data.js").Port)} item One that is on screen.
   * @param {string} [side]
   */
  selectItem(item, side = "forward") {
    const bound = item ? this.report.callbacks.filter((x) => drawsCallback(item, x)) : [];
    const typed = bound.filter((x) => hasTypesOf(item, x));
    const likely = typed.length ? typed : bound;
    const callback = likely.find((x) => x.trace === this.trace) ?? likely[0] ?? null;
    this.set({ item, side, callback, entry: null, focus: item ? "item" : "trace" });
  }

  /**
   * @param {import("./data.js").Box} box Any box of the graph.
   * @param {string} [side]
   * @param {string} [tab]
   */
  reveal(box, side = "forward", tab = "Graph") {
    Object.assign(this, { tab, opened: this.viewOf(box) });
    this.selectItem(box, side);
  }

  /**
   * Selects the box of a node, once its graph has come.
   * @param {import("./data.js").Trace} trace
   * @param {number} node
   * @param {string} [tab]
   */
  async revealNode(trace, node, tab = "Graph") {
    if (trace !== this.trace || !this.graph) await this.selectTrace(trace, { tab });
    const found = this.trace === trace && this.graph && boxOfNode(this.graph, node);
    if (found) this.reveal(...found, tab);
  }

  /** @param {import("./data.js").Box} box */
  open(box) {
    const opened = box.twin ?? (box.kind === "repeat" ? box.children[0] : box);
    if (opened.kind === "repeat") this.open(opened);
    else if (opened.view) this.set({ opened, item: opened.parent && opened, focus: opened.parent ? "item" : "trace" });
    else this.reveal(opened);
  }

  close() {
    const box = lineage(this.opened).findLast((x) => x.parent?.kind !== "repeat");
    if (!box.parent) return;
    // Back to the outermost view that draws it, which is the one that it was opened from.
    this.opened = lineage(box).find((x) => this.isDrawnIn(box, x));
    this.selectItem(box);
  }

  /**
   * @param {import("./data.js").Box} box
   * @param {import("./data.js").Box} opened
   */
  isDrawnIn(box, opened) {
    if (!opened.view) return false;
    return this.graph.itemsOf(opened).includes(box) || opened.view.frames.some((x) => this.graph.boxes[x] === box);
  }

  /**
   * @param {import("./data.js").Box} box
   * @returns {import("./data.js").Box} The box to open so that `box`, or its repeat, is seen.
   */
  viewOf(box) {
    if (this.opened && this.isDrawnIn(box, this.opened)) return this.opened;
    const path = lineage(box);
    return path.find((x) => this.isDrawnIn(box, x)) ?? path.findLast((x) => x.view);
  }
}
