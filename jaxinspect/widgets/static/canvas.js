/** The drawing of the open box: its words, its selection, and the mouse and keys on it. */

import { paintColouring } from "./colouring.js";
import { lineage } from "./data.js";
import { button, fill, html, svg } from "./dom.js";
import { paintFinding, paintStop } from "./path.js";
import { paintCollectives } from "./sharding-marks.js";
import { Viewport } from "./viewport.js";

/** @typedef {{element: SVGElement, box: import("./data.js").Box, side: string}} Drawn */

const LABEL_LENGTH = 36;
const DIRECTIONS = { ArrowUp: [0, -1], ArrowDown: [0, 1], ArrowLeft: [-1, 0], ArrowRight: [1, 0] };
const KEY_HELP = "Graph. Arrow keys select, Enter opens, Backspace closes, plus and minus zoom.";

/** @param {string} text Cut as `shorten` in Python cuts it, which sized the box. */
function shortened(text) {
  const head = Math.floor((LABEL_LENGTH - 1) / 3);
  return text.length <= LABEL_LENGTH ? text : `${text.slice(0, head)}…${text.slice(head + 1 - LABEL_LENGTH)}`;
}

/** @param {Element} element */
function centreOf(element) {
  const { x, y, width, height } = element.getBoundingClientRect();
  return [x + width / 2, y + height / 2];
}

/** @param {?Element} element */
function sideOfElement(element) {
  return element?.classList.contains("twin") ? "backward" : "forward";
}

/** @param {any} target */
function opens(target) {
  return Boolean(target?.children?.length || target?.twin);
}

export class Canvas {
  /** @param {import("./store.js").Store} store */
  constructor(store) {
    this.store = store;
    this.viewport = new Viewport();
    /** The box or port behind each drawn item and frame. */
    this.targets = new Map();
    this.drawn = this.marked = null;
    /** What the overlays were painted from. */
    this.painted = [];
    this.legend = html("div.ji-legend");
    this.zoomButtons = html(
      "div.ji-group-of-buttons",
      {},
      button("+", "Zoom in", () => this.viewport.zoom(1.25)),
      button("−", "Zoom out", () => this.viewport.zoom(0.8)),
      button("Fit", "Fit to view", () => this.viewport.fit(0)),
    );
    const attributes = { tabindex: 0, role: "application", "aria-label": KEY_HELP, onkeydown: (e) => this.press(e) };
    this.element = html("div.ji-canvas", attributes, this.viewport.element);
    this.viewport.element.addEventListener("click", (event) => this.click(event));
  }

  update() {
    const { opened, item } = this.store;
    if (opened !== this.drawn) this.draw(opened);
    this.paint();
    const path = item?.children ? lineage(item) : [item];
    const drawn = path.findLast((box) => [...this.targets].some(([element, x]) => x === box && (element.dataset.item || x === item)));
    // Both sides of the mirror light up. `selected` is the one that was chosen.
    const lit = [...this.targets.keys()].filter((element) => this.targets.get(element) === drawn);
    const selected = lit.find((element) => sideOfElement(element) === this.store.side) ?? lit[0];
    for (const element of this.targets.keys()) {
      element.classList.toggle("selected", element === selected);
      element.classList.toggle("partner", element !== selected && lit.includes(element));
    }
    for (const edge of this.viewport.content.querySelectorAll(".edge")) {
      edge.classList.toggle("selected", edge.dataset.ends.split(" ").includes(selected?.dataset.item));
    }
    this.viewport.follow(selected?.dataset.item ? selected : null);
    this.marked = selected;
  }

  /** @param {import("./data.js").Box} box Equal boxes share a drawing, so its words are filled in here. */
  draw(box) {
    const { graph } = this.store;
    const items = graph.itemsOf(box);
    this.drawn = box;
    this.viewport.show(graph.drawings[box.view.drawing], box.view.isMirrored);
    this.targets.clear();
    for (const element of this.viewport.content.querySelectorAll("[data-item], [data-frame]")) {
      const target = items[element.dataset.item] ?? graph.boxes[box.view.frames[element.dataset.frame]];
      this.targets.set(element, target);
      const isTwin = sideOfElement(element) === "backward";
      element.querySelector(".label").replaceChildren(shortened(isTwin && target.children ? `∂ ${target.label}` : target.label));
      if (!isTwin) element.querySelector(".caption")?.replaceChildren(shortened(target.caption));
      element.append(svg("title", {}, [target.label, target.at?.label].filter(Boolean).join("  ")));
    }
  }

  /** Lays the colouring, the finding and the debugger's signs over the drawing. */
  paint() {
    const { graph, opened, trace, colourings, colourBy, call } = this.store;
    const colouring = (colourings.get(colourBy)?.call ?? call) === call ? colourings.get(colourBy) : undefined;
    const finding = this.store.finding?.trace === trace ? this.store.finding : null;
    const stop = this.store.stop?.trace === trace ? this.store.stop : null;
    const marks = this.store.report.sharding[trace.id]?.marks;
    const sources = [opened, colouring, finding, stop, marks];
    if (sources.every((x, index) => x === this.painted[index])) return;
    this.painted = sources;
    const all = (selector) => [...this.viewport.content.querySelectorAll(selector)];
    for (const overlay of all(".overlay")) overlay.remove();
    for (const element of all(".flagged, .on-path")) element.classList.remove("flagged", "on-path");
    for (const shape of all(".shape[style]")) shape.removeAttribute("style");
    const drawn = [...this.targets]
      .filter(([element, target]) => element.dataset.item && target.children)
      .map(([element, box]) => ({ element, box, side: sideOfElement(element) }));
    fill(this.legend, colouring && paintColouring(graph, colouring, drawn), marks && paintCollectives(graph, graph.itemsOf(opened), marks, drawn, all(".edge")));
    if (finding) paintFinding(graph, finding, drawn, all(".edge"));
    if (stop) paintStop(graph, stop, drawn);
  }

  /** @param {MouseEvent} event */
  click(event) {
    if (this.viewport.wasDragged) return;
    const element = event.target.closest("[data-item], [data-frame]");
    const target = this.targets.get(element) ?? null;
    const isOpening = event.target.closest(".opener") || (event.detail === 2 && target === this.store.item);
    if (isOpening && opens(target)) this.store.open(target);
    else this.store.selectItem(target, sideOfElement(element));
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    if (event.target !== this.element || event.ctrlKey || event.metaKey || event.altKey) return;
    const { store, viewport } = this;
    const actions = {
      Enter: () => opens(store.item) && store.open(store.item),
      Backspace: () => store.close(),
      "+": () => viewport.zoom(1.25),
      "=": () => viewport.zoom(1.25),
      "-": () => viewport.zoom(0.8),
      0: () => viewport.fit(0),
    };
    if (event.key in DIRECTIONS) this.step(DIRECTIONS[event.key]);
    else if (event.key in actions && !(event.shiftKey && event.key === "Enter")) actions[event.key]();
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  /** @param {number[]} direction Selects the nearest item that way, or the topmost to begin with. */
  step([dx, dy]) {
    const items = [...this.targets.keys()].filter((element) => element.dataset.item && element !== this.marked);
    const origin = this.marked?.dataset.item && centreOf(this.marked);
    const distance = (element) => {
      const [x, y] = centreOf(element);
      if (!origin) return y;
      const ahead = (x - origin[0]) * dx + (y - origin[1]) * dy;
      return ahead > 4 ? ahead + 1.5 * Math.abs((x - origin[0]) * dy + (y - origin[1]) * dx) : Infinity;
    };
    const [nearest] = items.filter((x) => distance(x) < Infinity).sort((a, b) => distance(a) - distance(b));
    if (nearest) this.store.selectItem(this.targets.get(nearest), sideOfElement(nearest));
  }
}
