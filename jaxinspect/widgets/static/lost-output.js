/**
 * Draws again a widget that JupyterLab gave up on after a reload.
 *
 * ipywidgets polls for an output's model for two seconds, and does not look once more after its last sleep.
 * A model that is restored during that sleep is "not found" for good. On a busy page the sleep is long.
 */

const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";
/** ipywidgets gives an output this class only when it has failed. */
const FAILED_OUTPUT = ".jp-OutputArea-output.jupyter-widgets:not(:has(*))";

/**
 * @typedef {{data: Record<string, any>, setData: (changes: object) => void}} Output
 * @typedef {{outputs?: {length: number, get: (index: number) => Output}}} Cell
 */

/**
 * @param {Iterable<Cell>} cells
 * @param {string} modelId
 * @returns {{output: Output, index: number} | undefined} The output that shows this widget, and its place in its cell.
 */
function findOutput(cells, modelId) {
  for (const { outputs } of cells) {
    for (let index = 0; outputs && index < outputs.length; index++) {
      const output = outputs.get(index);
      if (output.data[WIDGET_VIEW]?.model_id === modelId) return { output, index };
    }
  }
  return undefined;
}

/**
 * Watches a widget's output until it is drawn or has failed. JupyterLab may attach its cell much later.
 * @param {{get: (name: string) => string, widget_manager: any}} model One that has just been restored.
 * @returns {() => void} Stops watching.
 */
export function redrawIfLost(model) {
  const cells = model.widget_manager?.context?.model?.cells;
  const found = cells && findOutput(cells, model.get("displayed_id"));
  const stills = document.getElementsByClassName(model.get("marker"));
  const check = () => {
    const row = stills[0]?.closest(".jp-OutputArea")?.querySelectorAll(":scope > .jp-OutputArea-child")[found.index];
    const hasFailed = row?.querySelector(FAILED_OUTPUT);
    if (hasFailed || row?.querySelector(".ji-panel")) observer.disconnect();
    if (hasFailed) found.output.setData({});
  };
  const observer = new MutationObserver(check);
  if (found) {
    observer.observe(document.body, { subtree: true, childList: true });
    check();
  }
  return () => observer.disconnect();
}
