/** The entry point of an exported page. */

import { mountPanel } from "./panel.js";

const pageHost = document.getElementById("jaxinspect");
await mountPanel(pageHost, pageHost.dataset.report, null);
