// Plots the fleet's requests. Refusals have a plot and a scale of their own, so that allowed traffic cannot hide them.

import { element, find, setChildren } from "./dom.js";
import { figure, formatCount, formatNumber, formatRule, ruleName, word } from "./format.js";
import { showInPanel } from "./panel.js";
import { drawStackedBars } from "./plot.js";

/** @typedef {import("./api_types").RateSeries} RateSeries */
/** @typedef {{ name: Node, className: string, counts: number[] }} Layer */

/** Each plot takes the series colours of console.css in its own order. Green comes last, except for allowed requests. */
const COLOUR_ORDERS = { refused: [0, 1, 2, 4, 5, 3], flagged: [5, 4, 2, 1, 0, 3], allowed: [3, 5, 1, 4, 2, 0] };
/** Series are ranked by this many of their latest seconds, so that a present burst comes before a finished one. */
const RECENT_SECONDS = 5;
const FLAGGING_VERDICTS = ["tag", "shadow"];

/** @param {number[]} counts */
const sum = (counts) => counts.reduce((total, count) => total + count, 0);
/** @param {RateSeries} series */
const idOf = (series) => `${formatRule(series)}: ${series.verdict}`;

/** @param {import("./poller.js").Poller<import("./api_types").Fleet>} fleet */
export function showRates(fleet) {
  const refused = new RatePlot("#refused-plot", COLOUR_ORDERS.refused);
  const flagged = new RatePlot("#flagged-plot", COLOUR_ORDERS.flagged);
  const allowed = new RatePlot("#allowed-plot", COLOUR_ORDERS.allowed);
  addEventListener("resize", () => fleet.notify());
  showInPanel(find("#rates", HTMLElement), fleet, ({ rates }, age) => {
    const span = { seconds: rates.seconds, age: rates.age + (fleet.isStale ? age : 0), isStale: fleet.isStale };
    const plotOf = (/** @type {RateSeries} */ { verdict }) =>
      verdict === "allow" ? allowed : FLAGGING_VERDICTS.includes(verdict) ? flagged : refused;
    flagged.figure.hidden = !rates.series.some((series) => plotOf(series) === flagged);
    for (const plot of [refused, flagged, allowed].filter(({ figure }) => !figure.hidden)) {
      plot.show(rates.series.filter((series) => plotOf(series) === plot), span);
    }
  });
}

class RatePlot {
  /** @type {Map<string, number>} A series keeps its colour for as long as it is shown. */
  #colours = new Map();
  #palette;

  /**
   * @param {string} selector
   * @param {number[]} palette Series beyond its length are summed into one.
   */
  constructor(selector, palette) {
    this.figure = find(selector, HTMLElement);
    this.#palette = palette;
  }

  /**
   * @param {RateSeries[]} series
   * @param {{ seconds: number, age: number, isStale: boolean }} span
   */
  show(series, span) {
    const [layers, svg] = [this.#toLayers(series), find("svg", SVGSVGElement, this.figure)];
    drawStackedBars(svg, layers, span);
    svg.ariaLabel = `${formatCount(sum(series.flatMap(({ counts }) => counts)), "request")} in the last two minutes`;
    const entries = layers.map((layer) => legendEntry(layer, span.isStale));
    const none = span.seconds ? "None." : "No counts yet.";
    setChildren(find("ul", HTMLElement, this.figure), ...entries, !entries.length && element("li", { className: "hint" }, none));
  }

  /**
   * @param {RateSeries[]} series
   * @returns {Layer[]}
   */
  #toLayers(series) {
    const recent = (/** @type {RateSeries} */ { counts }) => sum(counts.slice(-RECENT_SECONDS));
    const ranked = series.toSorted((one, other) => recent(other) - recent(one) || sum(other.counts) - sum(one.counts));
    const [shown, rest] = [ranked.slice(0, this.#palette.length), ranked.slice(this.#palette.length)];
    this.#colours = new Map([...this.#colours].filter(([id]) => shown.some((one) => idOf(one) === id)));

    const layers = shown.map((one) => ({
      name: element("span", {}, ruleName(one), ...(one.verdict === "allow" ? [] : [" ", word(`(${one.verdict})`)])),
      className: `series-${this.#colourOf(idOf(one))}`,
      counts: one.counts,
    }));
    if (rest.length === 0) return layers;
    const counts = rest[0].counts.map((_, index) => sum(rest.map((one) => one.counts[index])));
    return [...layers, { name: word(`${rest.length} more`), className: "series-other", counts }];
  }

  /** @param {string} id */
  #colourOf(id) {
    const taken = [...this.#colours.values()];
    const colour = this.#colours.get(id) ?? this.#palette.filter((free) => !taken.includes(free))[0];
    this.#colours.set(id, colour);
    return colour;
  }
}

/**
 * @param {Layer} layer
 * @param {boolean} isStale
 */
function legendEntry({ name, className, counts }, isStale) {
  return element(
    "li",
    {},
    element("span", { className: `swatch ${className}` }),
    name,
    element("b", {}, figure(isStale ? "?/s" : `${formatNumber(counts.at(-1) ?? 0)}/s`)),
    figure(`${formatNumber(sum(counts))} in all`, "hint"),
  );
}
