/** What anywidget runs for each widget. The real script and the styles are loaded once for the whole notebook. */

import { unpack } from "./unpack.js";

const STYLE_ID = "jaxinspect-style";

/** @param {string} bundle */
async function load(bundle) {
  const { script, style } = await unpack(bundle);
  const sheet = document.getElementById(STYLE_ID) ?? document.head.appendChild(document.createElement("style"));
  Object.assign(sheet, { id: STYLE_ID, textContent: style });
  const url = URL.createObjectURL(new Blob([script], { type: "text/javascript" }));
  return import(url).finally(() => URL.revokeObjectURL(url));
}

export default {
  /** @param {{model: any, el: HTMLElement}} view */
  async render(view) {
    const [bundle, modules] = [view.model.get("bundle"), (globalThis.jaxinspectModules ??= new Map())];
    if (!modules.has(bundle)) modules.set(bundle, load(bundle));
    return (await modules.get(bundle)).default.render(view);
  },
};
