/** Measured numbers, to three figures. */

/**
 * @param {number} number
 * @param {[number, string][]} scales From the largest to the smallest.
 */
function inThreeFigures(number, scales) {
  const rounded = Number(number.toPrecision(3));
  const [scale, unit] = scales.find(([scale]) => rounded >= scale) ?? scales.at(-1);
  const scaled = rounded / scale;
  return `${scaled.toFixed((scaled < 100) + (scaled < 10))} ${unit}`.trim();
}

/** @param {number} seconds */
export function preciseTime(seconds) {
  return seconds ? inThreeFigures(seconds, [[1, "s"], [1e-3, "ms"], [1e-6, "µs"]]) : "0";
}

/** @param {number} flops */
export function flopCount(flops) {
  return flops < 1000 ? String(flops) : inThreeFigures(flops, [[1e15, "P"], [1e12, "T"], [1e9, "G"], [1e6, "M"], [1e3, "k"]]);
}

/**
 * @param {number} part
 * @param {number} whole
 * @returns {string} A CSS length.
 */
export function widthOf(part, whole) {
  return `${whole ? (100 * part) / whole : 0}%`;
}

/**
 * @param {number} part
 * @param {number} whole
 */
export function percentOf(part, whole) {
  const percent = whole ? (100 * part) / whole : 0;
  return percent > 0 && percent < 0.5 ? "<1%" : `${percent.toFixed(0)}%`;
}
