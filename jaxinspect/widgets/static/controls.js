/** Controls that are made once and then updated, so that an answer from the kernel cannot undo what is being typed or picked. */

import { fill, html } from "./dom.js";

/** A whole number below a count, such as a loop's step. */
export class IndexInput {
  constructor() {
    this.input = html("input", { type: "number", min: 0 });
    this.element = html("label.ji-index");
    /** Whether it was changed by hand since it got the focus, and since it was last entered. */
    this.isEdited = this.isDraft = false;
    this.input.addEventListener("input", () => (this.isEdited = this.isDraft = true));
    this.input.addEventListener("change", () => this.commit());
    // In JupyterLab, Enter causes no `change`.
    this.input.addEventListener("keydown", (event) => event.key === "Enter" && this.commit());
    this.input.addEventListener("blur", () => {
      this.commit();
      this.isEdited = this.isDraft = false;
      this.input.value = this.value;
    });
  }

  /**
   * @param {string} name
   * @param {number} value
   * @param {number} count
   * @param {(value: number) => void} choose
   * @returns {HTMLElement}
   */
  show(name, value, count, choose) {
    const { input } = this;
    Object.assign(this, { count, choose });
    input.max = count - 1;
    input.setAttribute("aria-label", name);
    if (!this.isEdited && input.valueAsNumber !== value) {
      input.value = value;
      if (input.getRootNode().activeElement === input) input.select(); // Else the next digit would be appended.
    }
    this.value = value;
    return fill(this.element, `${name} `, input, html("span.ji-quiet", {}, ` of ${count.toLocaleString("en")}`));
  }

  commit() {
    const typed = this.input.valueAsNumber;
    if (!this.isDraft || Number.isNaN(typed)) return;
    this.isDraft = false;
    this.value = Math.min(Math.max(Math.trunc(typed), 0), this.count - 1);
    if (this.value !== typed) this.input.value = this.value;
    this.choose(this.value);
  }
}

/**
 * Gives a list these options, unless it has them already: replacing them would close it.
 * @param {HTMLSelectElement} select
 * @param {HTMLElement[]} options Or groups of them.
 * @param {string | number} value
 */
export function offer(select, options, value) {
  const isSame = options.length === select.children.length && options.every((x, index) => x.isEqualNode(select.children[index]));
  if (!isSame) fill(select, options);
  if (select.value !== String(value)) select.value = value;
  return select;
}
