/** What both widgets need of the notebook around them. */

import { html } from "./dom.js";

const KERNEL_ENDINGS = ["restarting", "autorestarting", "terminating", "dead"];

/** The way to the kernel, which ends when that stops or restarts. */
export class Connection {
  /** @param {{model: any, el: HTMLElement}} view */
  constructor({ model, el }) {
    const controller = new AbortController();
    this.model = model;
    /** Aborted once nothing can answer. */
    this.signal = controller.signal;
    this.end = () => controller.abort(new Error("The kernel has stopped or restarted. Run the cell again."));
    // ipywidgets marks the view at a restart, and from the first if the widget comes from a saved notebook.
    const checkView = () => el.closest(".jupyter-widgets-disconnected") && this.end();
    checkView();
    model.on("comm_live_update", checkView);
    // It says nothing of a shutdown. JupyterLab's kernel does, and other hosts have none.
    this.kernel = model.widget_manager?.kernel;
    this.checkKernel = () => (this.kernel === null || KERNEL_ENDINGS.includes(this.kernel?.status)) && this.end();
    this.checkKernel();
    this.kernel?.statusChanged?.connect(this.checkKernel);
    this.kernel?.disposed?.connect(this.end);
  }

  /** @param {() => void} listener Called when it ends, or now if it has. */
  onEnd(listener) {
    if (this.signal.aborted) listener();
    else this.signal.addEventListener("abort", listener);
  }

  /** @param {object} message */
  send(message) {
    try {
      if (!this.signal.aborted) this.model.send(message);
    } catch {
      this.end();
    }
  }

  /**
   * A widget's messages wait behind a running cell. The control channel does not, in a host that lets us use it.
   * @param {string} ticket
   */
  cancel(ticket) {
    this.send({ ticket, what: "cancel" });
    const { kernel } = this;
    if (this.signal.aborted || !kernel?.sendControlMessage) return;
    const header = { msg_id: `cancel-${ticket}`, msg_type: "jaxinspect_cancel", session: kernel.clientId, username: kernel.username, date: new Date().toISOString(), version: "5.3" };
    kernel.sendControlMessage({ channel: "control", header, parent_header: {}, metadata: {}, content: { ticket }, buffers: [] });
  }

  /** The kernel outlives the view, and must not keep it in memory. */
  release() {
    this.kernel?.statusChanged?.disconnect(this.checkKernel);
    this.kernel?.disposed?.disconnect(this.end);
  }
}

/**
 * Shows `content` in the widget's place, and hides the still output.
 * @param {{model: any, el: HTMLElement}} view
 * @param {HTMLElement} content
 */
export function attach({ model, el }, content) {
  // A rule, not a lookup: the still output may be attached later, and returns when the widget goes.
  const still = `.${CSS.escape(model.get("marker"))}`;
  el.append(html("style", {}, `${still}, .jp-OutputArea-child:has(${still}) { display: none !important; }`), content);
}
