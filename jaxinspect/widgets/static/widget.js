/** The entry point of the Jupyter widget. */

import { askerOf } from "./kernel.js";
import { mountPanel } from "./panel.js";

export default {
  /** @param {{model: any, el: HTMLElement}} view */
  async render({ model, el }) {
    const host = document.createElement("div");
    await mountPanel(host, model.get("report"), askerOf(model));
    // A rule, not a lookup: the still picture may be attached later, and returns when this goes.
    const still = `.${CSS.escape(model.get("marker"))}`;
    const rule = document.createElement("style");
    rule.textContent = `${still}, .jp-OutputArea-child:has(${still}) { display: none !important; }`;
    el.append(rule, host);
  },
};
