/** The mesh, and an array's blocks drawn on it. */

import { html, svg } from "./dom.js";

/**
 * @typedef {{text: string, axes: string[], parts: number[], blocks: number[]}} Layout
 * @typedef {{name: string, type: string, shape: number[], layout: ?number, bytes: number, size: string, whole: string}} PlacedArray
 * @typedef {{mesh: [string, number][], devices: string[], layouts: Layout[]}} MeshData
 */

const MOST_DRAWN_DEVICES = 256;
const GOLDEN_ANGLE = 137.5;

/** @param {number} block */
function blockColour(block) {
  const hue = Math.round(250 + block * GOLDEN_ANGLE) % 360;
  return block < 0 ? "transparent" : `light-dark(oklch(0.9 0.07 ${hue}), oklch(0.4 0.08 ${hue}))`;
}

/**
 * @param {number} flat
 * @param {number[]} sizes
 */
function unravel(flat, sizes) {
  return sizes.map((size, axis) => Math.floor(flat / sizes.slice(axis + 1).reduce((a, b) => a * b, 1)) % size);
}

/**
 * @param {number[]} shape
 * @param {Layout} layout
 * @param {number} block
 * @returns {string} Such as `[0:512, :]`.
 */
function blockSlices(shape, { parts }, block) {
  if (block < 0) return "nothing";
  if (parts.every((x) => x === 1)) return "all";
  const slices = unravel(block, parts).map((index, axis) => {
    const length = Math.ceil(shape[axis] / parts[axis]);
    return parts[axis] === 1 ? ":" : `${index * length}:${Math.min((index + 1) * length, shape[axis])}`;
  });
  return `[${slices.join(", ")}]`;
}

/** @param {MeshData} data The last axis runs across, and the others down. */
function meshColumns({ mesh }) {
  return mesh.findLast(([, size]) => size > 1)?.[1] ?? 1;
}

/**
 * The mesh in small, with one colour for each block.
 * @param {MeshData} data
 * @param {Layout} layout
 */
export function layoutGlyph(data, layout) {
  const [blocks, columns] = [layout.blocks.slice(0, MOST_DRAWN_DEVICES), meshColumns(data)];
  const rows = Math.ceil(blocks.length / columns);
  const side = Math.min(8, 64 / columns, 24 / rows);
  const cells = blocks.map((block, index) => {
    const place = { x: (index % columns) * side, y: Math.floor(index / columns) * side, width: side, height: side };
    return svg("rect", { ...place, style: { fill: blockColour(block) } });
  });
  return svg("svg", { class: "ji-layout-glyph", width: columns * side, height: rows * side, "aria-hidden": "true" }, cells);
}

/**
 * Each device of the mesh, with the part of `array` that it holds.
 * @param {MeshData} data
 * @param {PlacedArray} [array]
 */
export function meshPicture(data, array) {
  const layout = data.layouts[array?.layout ?? -1];
  const [sizes, columns] = [data.mesh.map(([, size]) => size), meshColumns(data)];
  const cells = data.devices.slice(0, MOST_DRAWN_DEVICES).map((device, index) => {
    const block = layout?.blocks[index];
    const place = unravel(index, sizes).map((at, axis) => `${data.mesh[axis][0]}=${at}`).join(", ");
    const holds = array && layout ? blockSlices(array.shape, layout, block) : place;
    const style = layout ? { background: blockColour(block) } : {};
    return html("div.ji-device", { role: "listitem", title: `${device} at ${place}: ${holds}`, style }, html("span", {}, device), html("code", {}, holds));
  });
  const style = { gridTemplateColumns: `repeat(${columns}, minmax(min-content, max-content))` };
  const named = data.mesh.filter(([, size]) => size > 1).map(([name]) => name);
  const hidden = data.devices.length - cells.length;
  return html(
    "div.ji-mesh",
    {},
    html("span.ji-mesh-across", {}, `${named.at(-1) ?? ""} →`),
    named.length > 1 && html("span.ji-mesh-down", {}, `${named.slice(0, -1).join(", ")} →`),
    html("div.ji-devices", { role: "list", "aria-label": "Devices", style }, cells),
    hidden > 0 && html("p.ji-quiet", {}, `and ${hidden.toLocaleString("en")} more devices`),
  );
}
