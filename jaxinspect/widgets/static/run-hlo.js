/** The optimised HLO, with each operation's time and a link to the node that it stems from. */

import { fill, html, link } from "./dom.js";
import { preciseTime } from "./run-units.js";

const HLO_LINES_A_PAGE = 150;

/**
 * @param {any} profile
 * @param {number} start The line to show first.
 * @param {(node: number) => void} select
 * @returns {HTMLElement}
 */
export function hloView({ hlo, operations, nodes }, start, select) {
  const element = html("div.ji-hlo");
  const byLine = new Map(operations.map((x) => [x.line, x]));
  let current, first, last;

  const code = (text) =>
    text.split(/(?<=(?:calls|body|condition|to_apply)=)(%[\w.-]+)/).map((part, index) => {
      const open = () => jump(hlo.findIndex(([other]) => other.startsWith(`${part} `)));
      return index % 2 ? link(part, open) : part;
    });
  const line = ([text, own], index) => {
    const operation = byLine.get(first + index);
    const node = operation?.nodes[0] ?? own;
    const origin = nodes[node] && link(`← ${nodes[node].op} ${nodes[node].at}`, () => select(node));
    return html("div", { class: first + index === current && "current" }, html("b", {}, operation && preciseTime(operation.seconds)), html("span", {}, code(text), " ", origin));
  };
  const draw = () => {
    const widen = (before, after) => () => {
      [first, last] = [Math.max(first - before, 0), last + after];
      draw();
    };
    fill(element, first > 0 && link("Show earlier lines", widen(HLO_LINES_A_PAGE, 0)), hlo.slice(first, last).map(line), last < hlo.length && link("Show later lines", widen(0, HLO_LINES_A_PAGE)));
  };
  const jump = (number) => {
    [current, first, last] = [number, Math.max(number - 1, 0), number + HLO_LINES_A_PAGE];
    draw();
    element.scrollTop = 0;
  };
  jump(start);
  return element;
}
