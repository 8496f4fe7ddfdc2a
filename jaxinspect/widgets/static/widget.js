/** The entry point of the Jupyter widget. */

import { unpack } from "./data.js";
import { mountPanel } from "./panel.js";

/**
 * @param {any} model
 * @param {string} what
 * @param {number} trace
 * @returns {Promise<any>}
 */
function ask(model, what, trace) {
  return new Promise((resolve, reject) => {
    const listen = (answer) => {
      if (answer.trace !== trace || answer.what !== what) return;
      model.off("msg:custom", listen);
      if (answer.error) reject(new Error(answer.error));
      else resolve(unpack(answer.data));
    };
    model.on("msg:custom", listen);
    model.send({ what, trace });
  });
}

export default {
  /** @param {{model: any, el: HTMLElement}} view */
  async render({ model, el }) {
    const host = document.createElement("div");
    await mountPanel(host, model.get("report"), (what, trace) => ask(model, what, trace));
    // A rule, not a lookup: the still picture may be attached later, and returns when this goes.
    const still = `.${CSS.escape(model.get("marker"))}`;
    const rule = document.createElement("style");
    rule.textContent = `${still}, .jp-OutputArea-child:has(${still}) { display: none !important; }`;
    el.append(rule, host);
  },
};
