/** Requests to the kernel. */

import { unpack } from "./unpack.js";

/**
 * @typedef {Promise<any> & {cancel: () => void}} Request A cancelled one rejects with an error named `AbortError`.
 * @typedef {(what: string, params?: object, onProgress?: (doing: string, fraction: ?number) => void) => Request} Ask
 */

/**
 * @param {import("./jupyter.js").Connection} connection
 * @returns {Ask}
 */
export function askerOf(connection) {
  /** The requests that wait for an answer, by ticket. Every view of the widget, in every window, hears every answer. */
  const waiting = new Map();
  const take = (ticket) => {
    const request = waiting.get(ticket);
    waiting.delete(ticket);
    return request;
  };
  connection.model.on("msg:custom", ({ ticket, progress, error, traceback, data }) => {
    if (progress) waiting.get(ticket)?.onProgress(...progress);
    else if (error) take(ticket)?.reject(new Error(error, { cause: traceback }));
    else take(ticket)?.resolve(unpack(data));
  });
  const failAll = () => [...waiting.keys()].forEach((ticket) => take(ticket).reject(connection.signal.reason));
  connection.onEnd(failAll);

  return (what, params = {}, onProgress = () => {}) => {
    const ticket = crypto.getRandomValues(new Uint32Array(2)).join("-");
    const { promise, resolve, reject } = Promise.withResolvers();
    const cancel = () => {
      const request = take(ticket);
      request?.reject(new DOMException("Cancelled", "AbortError"));
      if (request) connection.cancel(ticket);
    };
    waiting.set(ticket, { resolve, reject, onProgress });
    connection.send({ ticket, what, params });
    if (connection.signal.aborted) failAll();
    return Object.assign(promise, { cancel });
  };
}
