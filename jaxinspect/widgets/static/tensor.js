/** Arrays, drawn and written: shape, bytes and sharding. */

import { html, svg } from "./dom.js";

const GLYPH = { width: 38, height: 34 };
const SHEET_STEP = 2.5;

/**
 * @param {number | string} size
 * @param {number} most
 */
function sideOf(size, most) {
  return Math.min(most, 5 + 3 * Math.log2(Math.max(Number(size) || 16, 1)));
}

/**
 * The last two axes are a sheet, on a log scale, and earlier ones stack sheets behind it.
 * Lines cut it where it is sharded.
 * @param {import("./data.js").Type} type
 */
function glyph({ shape, parts, text }) {
  const [rows, columns] = [1, 1, ...shape].slice(-2);
  const [rowParts, columnParts] = [1, 1, ...shape.map((_, axis) => parts[axis] ?? 1)].slice(-2);
  const leading = shape.slice(0, -2).reduce((product, size) => product * (Number(size) || 2), 1);
  const sheets = Math.min(leading, 4) || 1;
  const isStackCut = parts.slice(0, Math.max(shape.length - 2, 0)).some((count) => count > 1);
  const depth = (sheets - 1) * SHEET_STEP;
  const [width, height] = [sideOf(columns, GLYPH.width - 2 - depth), sideOf(rows, GLYPH.height - 2 - depth)];
  const [x, y] = [(GLYPH.width - width - depth) / 2, (GLYPH.height - height + depth) / 2];
  const stack = Array.from({ length: sheets }, (_, index) => {
    const back = (sheets - 1 - index) * SHEET_STEP;
    const isOtherShard = isStackCut && index < sheets / 2;
    return svg("rect", { x: x + back, y: y - back, width, height, rx: shape.length ? 1 : 3, class: isOtherShard && "cut" });
  });
  const cuts = (count, line) => Array.from({ length: Math.min(count, 8) - 1 }, (_, i) => line((i + 1) / Math.min(count, 8)));
  const lines = [
    ...cuts(rowParts, (share) => `M${x - 2} ${y + height * share}h${width + 4}`),
    ...cuts(columnParts, (share) => `M${x + width * share} ${y - 2}v${height + 4}`),
  ];
  const cut = lines.length > 0 && svg("path", { class: "cut", d: lines.join("") });
  return svg("svg", { class: "ji-glyph", ...GLYPH, role: "img", "aria-label": text }, stack, cut);
}

/**
 * @param {import("./data.js").Tensors} tensors
 * @returns {import("./dom.js").Child}
 */
export function tensorList({ count, shown }) {
  const rows = shown.map(([name, type]) => {
    const facts = html("span.ji-quiet", {}, [type.bytes, type.sharding].filter(Boolean).join(" · "));
    const words = html("div", {}, html("code.ji-path", {}, name), html("div", {}, html("code", {}, type.text), " ", facts));
    return html("div.ji-tensor", {}, glyph(type), words);
  });
  return [rows, count > shown.length && html("p.ji-quiet", {}, `and ${(count - shown.length).toLocaleString("en")} more`)];
}
