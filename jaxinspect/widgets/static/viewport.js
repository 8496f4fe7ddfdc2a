/** Pans and zooms a drawing. */

import { svg } from "./dom.js";

const PADDING = 14;
const SMALLEST_READABLE = 0.78;
const SMALLEST_WIDE = 0.5;
const DRAG_THRESHOLD = 4;

export class Viewport {
  constructor() {
    this.content = svg("g");
    this.element = svg("svg", { class: "ji-drawing" }, this.content);
    this.size = { width: 0, height: 0 };
    this.x = this.y = 0;
    this.scale = 1;
    this.isFitted = true;
    /** Whether the last press moved the drawing, and so was no click. */
    this.wasDragged = false;
    this.element.addEventListener("pointerdown", (event) => this.drag(event));
    this.element.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    /** The selected part, which stays in sight. */
    this.followed = null;
    new ResizeObserver(() => this.resize()).observe(this.element);
  }

  resize() {
    if (this.isFitted) this.fit();
    if (this.followed?.isConnected) this.bringIntoView(this.followed);
  }

  /** @param {?Element} part */
  follow(part) {
    if (part && part !== this.followed) this.bringIntoView(part);
    this.followed = part;
  }

  /**
   * @param {{markup: string, width: number, height: number}} drawing Python has escaped its text.
   * @param {boolean} isWide Whether seeing both its sides is worth smaller letters.
   */
  show(drawing, isWide) {
    this.narrowest = isWide ? SMALLEST_WIDE : SMALLEST_READABLE;
    this.content.innerHTML = drawing.markup;
    this.size = drawing;
    this.fit();
  }

  /** @param {number} [smallest] Below this scale, the drawing overflows instead of shrinking. */
  fit(smallest = SMALLEST_READABLE) {
    const { width, height } = this.element.getBoundingClientRect();
    const across = Math.max((width - 2 * PADDING) / this.size.width, smallest && this.narrowest);
    const scale = Math.min(1.1, across, Math.max((height - 2 * PADDING) / this.size.height, smallest)) || 1;
    this.place((width - this.size.width * scale) / 2, Math.max((height - this.size.height * scale) / 2, PADDING), scale);
    this.isFitted = smallest === SMALLEST_READABLE;
  }

  /**
   * @param {number} x
   * @param {number} y
   * @param {number} [scale]
   */
  place(x, y, scale = this.scale) {
    Object.assign(this, { x, y, scale, isFitted: false });
    this.content.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }

  /**
   * @param {number} factor
   * @param {{clientX: number, clientY: number}} [pointer] The point that stays put. The centre by default.
   */
  zoom(factor, pointer) {
    const frame = this.element.getBoundingClientRect();
    const x = pointer ? pointer.clientX - frame.left : frame.width / 2;
    const y = pointer ? pointer.clientY - frame.top : frame.height / 2;
    const change = Math.min(4, Math.max(0.05, this.scale * factor)) / this.scale;
    this.place(x - (x - this.x) * change, y - (y - this.y) * change, this.scale * change);
  }

  /** @param {Element} part Brought to the centre, if it is out of sight. */
  bringIntoView(part) {
    const frame = this.element.getBoundingClientRect();
    const { left, right, top, bottom } = part.getBoundingClientRect();
    const dx = left < frame.left || right > frame.right ? (frame.left + frame.right - left - right) / 2 : 0;
    const dy = top < frame.top || bottom > frame.bottom ? (frame.top + frame.bottom - top - bottom) / 2 : 0;
    const { isFitted } = this;
    if (frame.width && (dx || dy)) this.place(this.x + dx, this.y + dy);
    this.isFitted = isFitted;
  }

  /** @param {PointerEvent} press */
  drag(press) {
    if (press.button !== 0) return;
    const { x, y } = this;
    const release = new AbortController();
    this.wasDragged = false;
    const move = (event) => {
      const [dx, dy] = [event.clientX - press.clientX, event.clientY - press.clientY];
      this.wasDragged ||= Math.hypot(dx, dy) > DRAG_THRESHOLD;
      if (this.wasDragged) this.place(x + dx, y + dy);
    };
    window.addEventListener("pointermove", move, { signal: release.signal });
    for (const end of ["pointerup", "pointercancel"]) {
      window.addEventListener(end, () => release.abort(), { signal: release.signal });
    }
  }

  /** @param {WheelEvent} event The notebook keeps the wheel until the drawing is clicked. */
  wheel(event) {
    if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(-event.deltaY / 300), event);
    else if (this.element.parentElement.matches(":focus-within")) this.place(this.x - event.deltaX, this.y - event.deltaY);
    else return;
    event.preventDefault();
  }
}
