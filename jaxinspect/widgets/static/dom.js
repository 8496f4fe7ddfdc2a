/** Builds elements. Strings become text nodes, so the user's names are never read as markup. */

/** @typedef {Node | string | null | undefined | false | Child[]} Child */

/**
 * @param {Element} element
 * @param {Record<string, any>} attributes `on…` names are listeners; null and false are left out.
 * @param {Child[]} children
 */
function furnish(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== null && value !== undefined && value !== false) element.setAttribute(name, value);
  }
  return fill(element, children);
}

/**
 * Replaces an element's contents. A child that stays is not touched, so it keeps its focus and its scrolling.
 * @template {Element} T
 * @param {T} element
 * @param {Child[]} children
 * @returns {T}
 */
export function fill(element, ...children) {
  const wanted = children.flat(Infinity).filter(Boolean);
  const staying = new Set(wanted.filter((child) => child.parentNode === element));
  for (const old of [...element.childNodes]) if (!staying.has(old)) old.remove();
  let next = element.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else if (next) next.before(child);
    else element.append(child);
  }
  return element;
}

/**
 * @param {string} selector A tag, then any classes, such as `div.ji-row`.
 * @param {Record<string, any>} [attributes]
 * @param {Child[]} children
 * @returns {HTMLElement}
 */
export function html(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return furnish(element, attributes, children);
}

/**
 * @param {string} tag
 * @param {Record<string, any>} [attributes]
 * @param {Child[]} children
 * @returns {SVGElement}
 */
export function svg(tag, attributes = {}, ...children) {
  return furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @param {Child} content
 * @param {string} description
 * @param {() => void} onclick
 */
export function button(content, description, onclick) {
  return html("button.ji-button", { type: "button", title: description, "aria-label": description, onclick }, content);
}

/**
 * @param {Child} content
 * @param {() => void} onclick
 */
export function link(content, onclick) {
  return html("button.ji-link", { type: "button", onclick }, content);
}

/**
 * Shows `quoted` parts of a sentence as code.
 * @param {string} sentence
 * @returns {Child[]}
 */
export function prose(sentence) {
  return sentence.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));
}

/**
 * @param {number} number
 * @param {string} noun
 */
export function counted(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

/**
 * Scrolls to a part that is out of sight. `scrollIntoView` would move the notebook too.
 * @param {Element} scroller
 * @param {Element} part
 */
export function showIn(scroller, part) {
  const [frame, { top, bottom }] = [scroller, part].map((x) => x.getBoundingClientRect());
  if (bottom <= frame.top || top >= frame.bottom) scroller.scrollTop += top - frame.top - frame.height / 4;
}
