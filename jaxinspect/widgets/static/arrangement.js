/** Puts the details beside the tab, or below it where the width is needed. */

const NARROWEST_BESIDE = 620;
const LOWEST_WINDOW = 720;

/**
 * Once a mirrored view has moved the details below they stay there, so that they do not jump at each box.
 * @param {import("./store.js").Store} store
 * @param {HTMLElement} panel
 */
export function arrange(store, panel) {
  let [width, widestMirror] = [Infinity, 0];
  const update = () => {
    const view = store.tab === "Graph" && store.opened?.view;
    if (view?.isMirrored) widestMirror = Math.max(widestMirror, store.graph.drawings[view.drawing].width);
    // Beside the details it would be drawn at under two thirds of its size.
    const isCramped = widestMirror > width && innerHeight >= LOWEST_WINDOW;
    panel.classList.toggle("ji-stacked", width < NARROWEST_BESIDE || isCramped);
    panel.classList.toggle("ji-without-details", !store.showsDetails && Boolean(view));
  };
  // An element of no height, since this changes the panel's.
  const ruler = panel.insertBefore(document.createElement("div"), panel.firstChild);
  new ResizeObserver(([{ contentRect }]) => {
    width = contentRect.width || width;
    update();
  }).observe(ruler);
  store.subscribe(update);
}
