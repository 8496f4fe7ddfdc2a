/** Keeps the keyboard's place in a panel whose parts are drawn again at any moment. */

/** Unless the focused element itself has this attribute, JupyterLab takes its keys for commands. */
const OWN_KEYS = "data-lm-suppress-shortcuts";

/** @param {Element} element */
function canHoldFocus(element) {
  return element.isConnected && !element.disabled && element.checkVisibility();
}

/** @param {Element} element What tells a control from its neighbours. */
function signatureOf(element) {
  return `${element.tagName} ${element.getAttribute("aria-label") ?? element.textContent}`;
}

/**
 * @param {Element} lost
 * @param {Element[]} around What held it, from the inside out.
 * @returns {?HTMLElement} The control that replaced it, else the nearest graph, row or pane.
 */
function heirOf(lost, around) {
  for (const holder of around.filter((x) => x.isConnected)) {
    const twins = [...holder.querySelectorAll(lost.tagName)].filter((x) => signatureOf(x) === signatureOf(lost));
    const places = holder.matches('[tabindex="0"]') ? [holder] : holder.querySelectorAll('[tabindex="0"]');
    const heir = [...twins, ...places].find(canHoldFocus);
    if (heir) return heir;
  }
  return null;
}

/** @param {KeyboardEvent} event Whether it is the notebook's, as saving and running a cell are. The panel's keys are plain ones. */
export function isNotebookKey({ key, ctrlKey, metaKey, altKey, shiftKey }) {
  return ctrlKey || metaKey || altKey || (shiftKey && key === "Enter") || /^F\d+$/.test(key);
}

/** @param {HTMLElement} panel If its focused control is removed, hidden or disabled, the focus moves on inside it. */
export function keepFocus(panel) {
  let [focused, around] = [null, []];
  const check = () => {
    if (!focused) return;
    if (!canHoldFocus(focused)) {
      const isElsewhere = ![focused, document.body, null].includes(panel.getRootNode().activeElement);
      const heir = isElsewhere ? null : heirOf(focused, around);
      focused = null;
      heir?.focus({ preventScroll: true });
    } else if (panel.getRootNode().activeElement !== focused) focused = null;
  };
  panel.addEventListener("focusin", (event) => {
    const path = event.composedPath();
    [focused, ...around] = path.slice(0, path.indexOf(panel) + 1);
    focused.toggleAttribute(OWN_KEYS, true);
  });
  panel.addEventListener("keydown", (event) => event.target.toggleAttribute(OWN_KEYS, !isNotebookKey(event)), { capture: true });
  panel.addEventListener("focusout", () => queueMicrotask(check));
  new MutationObserver(check).observe(panel, { subtree: true, childList: true, attributeFilter: ["hidden", "disabled"] });
}

/**
 * @param {KeyboardEvent} event
 * @param {HTMLElement[]} rows
 * @param {HTMLElement} [from]
 * @returns {?HTMLElement} The row that an arrow, Home or End leads to.
 */
export function rowAfterKey(event, rows, from = event.target) {
  const index = rows.indexOf(from);
  const next = { ArrowDown: index + 1, ArrowUp: index - 1, Home: 0, End: rows.length - 1 }[event.key];
  if (next === undefined || isNotebookKey(event)) return null;
  event.preventDefault();
  return rows[next] ?? null;
}

/**
 * Selects the row that a key leads to, as a click does.
 * @param {KeyboardEvent} event
 * @param {HTMLElement[]} rows
 */
export function selectRowByKey(event, rows) {
  if (isNotebookKey(event)) return;
  const row = event.key === "Enter" ? event.target : rowAfterKey(event, rows);
  row?.focus();
  row?.click();
}
