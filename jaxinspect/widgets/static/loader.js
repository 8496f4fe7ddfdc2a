/** What anywidget runs for each widget. The real script and the styles are loaded once for the whole notebook. */

import { redrawIfLost } from "./lost-output.js";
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

/** @param {any} model A reloaded page gets it without its bundle and report, which then come together. */
function fetchBulk(model) {
  const arrived = new Promise((resolve) => model.on("change:bundle", resolve));
  model.set("bulk_request", Math.random());
  model.save_changes();
  return arrived;
}

/**
 * If a busy page takes two seconds to import this, anywidget drops all that the kernel sends the widget from then on.
 * So the messages go straight to ipywidgets, in a host that lets us.
 * @param {any} model
 */
async function keepHearing(model) {
  const widget = await model.widget_manager.get_model(model.get("own_id"));
  const anyModel = Object.getPrototypeOf(widget);
  const hear = Object.getPrototypeOf(anyModel)._handle_comm_msg;
  if (hear && Object.hasOwn(anyModel, "_handle_comm_msg")) widget.comm?.on_msg(hear.bind(widget));
}

export default {
  /** @param {{model: any}} widget */
  initialize({ model }) {
    return model.get("bundle") ? undefined : redrawIfLost(model);
  },

  /** @param {{model: any, el: HTMLElement}} view */
  async render(view) {
    const { model } = view;
    await keepHearing(model).catch(() => {});
    if (!model.get("bundle")) await fetchBulk(model);
    const [bundle, modules] = [model.get("bundle"), (globalThis.jaxinspectModules ??= new Map())];
    if (!modules.has(bundle)) modules.set(bundle, load(bundle));
    return (await modules.get(bundle)).default.render(view);
  },
};
