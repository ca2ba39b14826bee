// Draws counts for each second as stacked bars, in which no series can hide another.

import { svgElement } from "./dom.js";

/** The plot ends now, and reaches this many seconds back. */
const PLOTTED_SECONDS = 120;
/** Counts are always about this many seconds behind, so a gap of that size is not marked. */
const USUAL_DELAY_SECONDS = 4;
const MIN_LABELLED_GAP_WIDTH = 70;
const MARGIN = { left: 40, right: 2, top: 8, bottom: 20 };
const AXIS_FORMAT = new Intl.NumberFormat("en", { notation: "compact" });

/**
 * Seconds with no counts are shaded, so that they do not read as zero.
 * @param {SVGSVGElement} svg
 * @param {{ className: string, counts: number[] }[]} stack The first series is drawn at the bottom.
 * @param {{ seconds: number, age: number }} span Each series has `seconds` counts, which end `age` seconds ago.
 */
export function drawStackedBars(svg, stack, { seconds, age }) {
  const [right, bottom] = [svg.clientWidth - MARGIN.right, svg.clientHeight - MARGIN.bottom];
  const totals = Array.from({ length: seconds }, (_, index) => stack.reduce((sum, { counts }) => sum + counts[index], 0));
  const step = roundUpToAxisStep(Math.max(2, ...totals) / 2);
  /** @param {number} secondsAgo */
  const x = (secondsAgo) => right - (Math.min(secondsAgo, PLOTTED_SECONDS) / PLOTTED_SECONDS) * (right - MARGIN.left);
  /** @param {number} count */
  const y = (count) => bottom - (count / (2 * step)) * (bottom - MARGIN.top);
  /** @type {(from: number, to: number) => SVGElement[]} */
  const shade = (from, to) => {
    const [left, width] = [x(from), x(to) - x(from)];
    const area = svgElement("rect", { class: "no-data", x: left, width, y: MARGIN.top, height: bottom - MARGIN.top });
    const label = svgElement("text", { x: left + width / 2, y: y(step) - 6, "text-anchor": "middle" }, "no counts");
    return width < MIN_LABELLED_GAP_WIDTH ? [area] : [area, label];
  };

  const gaps = [...shade(PLOTTED_SECONDS, age + seconds), ...(age > USUAL_DELAY_SECONDS ? shade(age, 0) : [])];
  const grid = [0, step, 2 * step].flatMap((count) => [
    svgElement("line", { x1: MARGIN.left, x2: right, y1: y(count), y2: y(count) }),
    svgElement("text", { x: MARGIN.left - 6, y: y(count) + 4, "text-anchor": "end" }, AXIS_FORMAT.format(count)),
  ]);
  const times = [
    svgElement("text", { x: x(PLOTTED_SECONDS), y: bottom + 16 }, "2 min ago"),
    svgElement("text", { x: x(PLOTTED_SECONDS / 2), y: bottom + 16, "text-anchor": "middle" }, "1 min ago"),
    svgElement("text", { x: x(0), y: bottom + 16, "text-anchor": "end" }, "now"),
  ];
  const heights = totals.map(() => 0);
  const bars = stack.map(({ className, counts }) => {
    const outlines = counts.map((count, index) => {
      const [ended, base] = [age + seconds - 1 - index, y(heights[index])];
      heights[index] += count;
      // A count that is small beside the peak still gets one pixel.
      return count ? `M${x(ended + 1)},${base}V${Math.min(y(heights[index]), base - 1)}H${x(ended)}V${base}Z` : "";
    });
    return svgElement("path", { class: className, d: outlines.join("") });
  });
  svg.replaceChildren(...gaps, ...grid, ...times, ...bars);
}

/**
 * Returns the lowest of 1, 2, 5, 10, 20 and so on that is at least `value`.
 * @param {number} value
 */
function roundUpToAxisStep(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * ([1, 2, 5].find((factor) => factor * magnitude >= value) ?? 10);
}
