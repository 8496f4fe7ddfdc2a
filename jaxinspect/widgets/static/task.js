/** Long work in the kernel, with its progress and a way to cancel it. */

import { button, fill, html, prose } from "./dom.js";

export class Task {
  /** @param {import("./store.js").Store} store */
  constructor(store) {
    this.store = store;
    /** @type {?import("./kernel.js").Request} */
    this.request = null;
    /** Whether the latest request was given up. */
    this.wasCancelled = false;
    this.words = html("span.ji-quiet");
    this.bar = html("progress", { max: 1 });
    this.working = [this.bar, this.words, button("Cancel", "Cancel", () => this.request?.cancel())];
    /** Empty, unless there is work or its error to show. */
    this.element = html("div.ji-task", { role: "status" });
  }

  /**
   * Takes the place of any request that is still open.
   * @param {string} what
   * @param {object} params
   * @returns {Promise<any>} Null if it failed or was cancelled.
   */
  async run(what, params) {
    this.request?.cancel();
    this.wasCancelled = false;
    this.report("Waiting for the kernel", null);
    fill(this.element, this.working);
    const request = (this.request = this.store.ask(what, params, (doing, fraction) => this.report(doing, fraction)));
    const answer = await request.catch((error) => error);
    if (request !== this.request) return null;
    this.request = null;
    this.wasCancelled = answer instanceof Error && answer.name === "AbortError";
    const why = answer instanceof Error ? !this.wasCancelled && answer.message : answer.unavailable;
    const remark = why || answer.caveat;
    const traceback = answer.cause && html("details", {}, html("summary", {}, "Traceback"), html("pre", {}, answer.cause));
    fill(this.element, remark && html("p.ji-why", {}, prose(remark)), traceback);
    return answer instanceof Error || why ? null : answer;
  }

  /**
   * @param {string} doing
   * @param {?number} fraction
   */
  report(doing, fraction) {
    this.words.textContent = `${doing}…`;
    if (fraction === null) this.bar.removeAttribute("value");
    else this.bar.value = fraction;
  }
}
