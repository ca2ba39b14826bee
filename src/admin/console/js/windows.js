// Plots what a customer has used in each window of the limits that have `retain`.

import { element, find, setChildren, svgElement } from "./dom.js";
import { clientLabel, figure, formatAmount, formatCount, formatNumber, formatTime, ruleName, word } from "./format.js";
import { drawWindowBars } from "./plot.js";

/** @typedef {import("./api_types").CustomerLimit} CustomerLimit */
/** @typedef {import("./api_types").WindowUsage} WindowUsage */

const MAX_LISTED_WINDOWS = 6;
/** A day on which the clocks go forward is this long. */
const SHORTEST_DAY_MS = 23 * 3600 * 1000;

const content = find("#windows [data-content]", HTMLElement);

/** @param {CustomerLimit[]} limits */
export function showWindows(limits) {
  while (content.children.length > limits.length) content.lastChild?.remove();
  limits.forEach((limit, index) => showWindowsOf(limit, content.children[index] ?? content.appendChild(emptyFigure())));
}

const emptyFigure = () => element("figure", {}, element("figcaption", {}), svgElement("svg", { role: "img" }), element("ul", {}));

/**
 * @param {CustomerLimit} limit
 * @param {Element} parent
 */
function showWindowsOf(limit, parent) {
  const [windows, svg] = [limit.windows ?? [], find("svg", SVGSVGElement, parent)];
  const subject = element("small", {}, word(limit.limit), " ", clientLabel(limit.label));
  setChildren(find("figcaption", HTMLElement, parent), ruleName(limit), " ", subject);

  const bars = windows.map((window, index) => ({
    start: Date.parse(window.window_start),
    end: Date.parse(window.window_end),
    used: window.used,
    limit: window.limit,
    name: startOf(window),
    title: `From ${startOf(window)}: ${useIn(window)}`,
    className: classOf(index),
  }));
  drawWindowBars(svg, bars);
  svg.ariaLabel = `Use in ${formatCount(windows.length, "window")}`;

  const unlisted = windows.length - MAX_LISTED_WINDOWS;
  const note = unlisted > 0 ? `${formatNumber(unlisted)} more are plotted. \`tidegate usage\` lists all.` : windows.length === 1 && "No earlier window has any use.";
  const entries = windows.slice(0, MAX_LISTED_WINDOWS).map(legendEntry);
  setChildren(find("ul", HTMLElement, parent), ...entries, note && element("li", { className: "hint" }, note));
}

/**
 * The open window comes first, and is paler because it is not complete.
 * @param {number} index
 */
const classOf = (index) => (index === 0 ? "series-5" : "series-1");

/** @param {WindowUsage} window */
const useIn = ({ used, limit }) => `${formatNumber(used)} of ${formatAmount(limit)}`;

/**
 * Gives the start in the policy's time zone, with the time of day only if the window is shorter than a day.
 * @param {WindowUsage} window
 */
function startOf({ window_start, window_end }) {
  const isShort = Date.parse(window_end) - Date.parse(window_start) < SHORTEST_DAY_MS;
  return isShort ? formatTime(window_start).replace(/:00$/, "") : window_start.slice(0, 10);
}

/**
 * @param {WindowUsage} window
 * @param {number} index
 */
function legendEntry(window, index) {
  const remarks = [window.plan, index === 0 && "open"].filter(Boolean).join(", ");
  const name = element("span", {}, figure(startOf(window)), " ", element("small", {}, word(remarks)));
  return element("li", {}, element("span", { className: `swatch ${classOf(index)}` }), name, element("b", {}, figure(useIn(window))));
}
