/** What differs between a cache entry and the one before it. */

/**
 * Called each time that the details are redrawn, which is after each `store.set`.
 * @param {import("./store.js").Store} store
 * @param {import("./data.js").Entry} entry
 * @returns {?HTMLElement}
 */
export function entryDiff(store, entry) {
  return null;
}
