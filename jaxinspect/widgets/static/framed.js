/** Starts a page whose script and styles come compressed, since a notebook holds one for each panel. */

import { unpack } from "./unpack.js";

const framed = await unpack(document.body.dataset.bundle ?? "");
document.head.append(
  Object.assign(document.createElement("style"), { textContent: framed.style }),
  Object.assign(document.createElement("script"), { type: "module", textContent: framed.script }),
);
