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
 * Watches the widget's output until it is drawn or has failed. A cell that is not drawn yet will find its model.
 * @param {{get: (name: string) => string, widget_manager: any}} model One that has just been created or restored.
 */
export function redrawIfLost(model) {
  const cells = model.widget_manager?.context?.model?.cells;
  const area = document.querySelector(`.${CSS.escape(model.get("marker"))}`)?.closest(".jp-OutputArea");
  const found = cells && findOutput(cells, model.get("displayed_id"));
  const row = found && area?.querySelectorAll(":scope > .jp-OutputArea-child")[found.index];
  if (!row) return;
  const check = () => {
    const hasFailed = row.querySelector(FAILED_OUTPUT);
    if (hasFailed || row.querySelector(".ji-panel")) observer.disconnect();
    if (hasFailed) found.output.setData({});
  };
  const observer = new MutationObserver(check);
  observer.observe(row, { subtree: true, childList: true });
  check();
}
