/** Requests to the kernel. */

import { unpack } from "./data.js";

/**
 * @typedef {Promise<any> & {cancel: () => void}} Request A cancelled one rejects with an error named `AbortError`.
 * @typedef {(what: string, params?: object, onProgress?: (doing: string, fraction: ?number) => void) => Request} Ask
 */

/**
 * @param {any} model The widget's.
 * @returns {Ask}
 */
export function askerOf(model) {
  return (what, params = {}, onProgress = () => {}) => {
    // Every view of the widget, in every window, hears every answer.
    const ticket = crypto.getRandomValues(new Uint32Array(2)).join("-");
    const { promise, resolve, reject } = Promise.withResolvers();
    const listen = (answer) => {
      if (answer.ticket !== ticket) return;
      if (answer.progress) return onProgress(...answer.progress);
      model.off("msg:custom", listen);
      if (answer.error) reject(new Error(answer.error));
      else resolve(unpack(answer.data));
    };
    const cancel = () => {
      model.off("msg:custom", listen);
      model.send({ ticket, what: "cancel" });
      reject(new DOMException("Cancelled", "AbortError"));
    };
    model.on("msg:custom", listen);
    model.send({ ticket, what, params });
    return Object.assign(promise, { cancel });
  };
}
