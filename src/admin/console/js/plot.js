// Draws counts over time as bars.

import { setChildren, svgElement } from "./dom.js";

/** The plot ends now, and reaches this many seconds back. */
const PLOTTED_SECONDS = 120;
/** Counts are always about this many seconds behind, so a gap of that size is not marked. */
const USUAL_DELAY_SECONDS = 4;
const MIN_LABELLED_GAP_WIDTH = 70;
/** A limit is drawn only up to this multiple of the highest use, so that it cannot flatten the bars. */
const MAX_LIMIT_TO_USE = 10;
const MAX_WINDOW_BAR_WIDTH = 64;
const MIN_CENTRED_NAME_WIDTH = 130;
const MARGIN = { left: 40, right: 2, top: 8, bottom: 20 };
const AXIS_FORMAT = new Intl.NumberFormat("en", { notation: "compact" });

/**
 * Stacks the counts of each second, so that no series can hide another. Seconds with no counts are
 * shaded, so that they do not read as zero.
 * @param {SVGSVGElement} svg
 * @param {{ className: string, counts: number[] }[]} stack The first series is drawn at the bottom.
 * @param {{ seconds: number, age: number }} span Each series has `seconds` counts, which end `age` seconds ago.
 */
export function drawStackedBars(svg, stack, { seconds, age }) {
  const totals = Array.from({ length: seconds }, (_, index) => stack.reduce((sum, { counts }) => sum + counts[index], 0));
  const { right, bottom, step, y, grid } = countAxis(svg, Math.max(2, ...totals));
  /** @param {number} secondsAgo */
  const x = (secondsAgo) => right - (Math.min(secondsAgo, PLOTTED_SECONDS) / PLOTTED_SECONDS) * (right - MARGIN.left);
  /** @type {(from: number, to: number) => SVGElement[]} */
  const shade = (from, to) => {
    const [left, width] = [x(from), x(to) - x(from)];
    const area = svgElement("rect", { class: "no-data", x: left, width, y: MARGIN.top, height: bottom - MARGIN.top });
    const label = svgElement("text", { x: left + width / 2, y: y(step) - 6, "text-anchor": "middle" }, "no counts");
    return width < MIN_LABELLED_GAP_WIDTH ? [area] : [area, label];
  };

  const gaps = [...shade(PLOTTED_SECONDS, age + seconds), ...(age > USUAL_DELAY_SECONDS ? shade(age, 0) : [])];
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
 * Draws a bar for each window at its place in time, so a window without use is a gap. A dashed line marks each limit.
 * @param {SVGSVGElement} svg
 * @param {{ start: number, end: number, used: number, limit: ?number, name: string, title: string, className: string }[]} windows
 *   The newest comes first, and there is at least one.
 */
export function drawWindowBars(svg, windows) {
  const [newest, oldest] = [windows[0], windows[windows.length - 1]];
  const highestUse = Math.max(...windows.map(({ used }) => used));
  const drawnLimits = windows.map(({ limit }) => (limit !== null && limit <= MAX_LIMIT_TO_USE * highestUse ? limit : 0));
  const { right, bottom, y, grid } = countAxis(svg, Math.max(highestUse, ...drawnLimits) || 2);
  /** @param {number} time */
  const x = (time) => MARGIN.left + ((time - oldest.start) / (newest.end - oldest.start)) * (right - MARGIN.left);

  const bars = windows.flatMap(({ start, end, used, title, className }, index) => {
    const [middle, limitY] = [(x(start) + x(end)) / 2, y(drawnLimits[index])];
    const width = Math.max(1, Math.min(0.8 * (x(end) - x(start)), MAX_WINDOW_BAR_WIDTH));
    const top = used ? Math.min(y(used), bottom - 1) : bottom;
    const bar = svgElement("path", { class: className, d: `M${middle - width / 2},${bottom}V${top}h${width}V${bottom}Z` });
    bar.append(svgElement("title", {}, title));
    return drawnLimits[index] ? [bar, svgElement("line", { class: "limit", x1: x(start), x2: x(end), y1: limitY, y2: limitY })] : [bar];
  });
  // A name is centred under its bar if there is room, and otherwise keeps to the plot's edge.
  const names = [...new Set([oldest, newest])].map(({ start, end, name }) => {
    const edge = start === oldest.start ? { x: MARGIN.left, "text-anchor": "start" } : { x: right, "text-anchor": "end" };
    const centre = { x: (x(start) + x(end)) / 2, "text-anchor": "middle" };
    return svgElement("text", { ...(x(end) - x(start) < MIN_CENTRED_NAME_WIDTH ? edge : centre), y: bottom + 16 }, name);
  });
  // A bar that is replaced would lose its tooltip.
  setChildren(svg, ...grid, ...names, ...bars);
}

/**
 * Lays out a plot whose counts reach `peak`. `y` gives the position of a count, and `step` is the count between lines.
 * @param {SVGSVGElement} svg
 * @param {number} peak
 */
function countAxis(svg, peak) {
  const [right, bottom] = [svg.clientWidth - MARGIN.right, svg.clientHeight - MARGIN.bottom];
  const step = roundUpToAxisStep(peak / 2);
  /** @param {number} count */
  const y = (count) => bottom - (count / (2 * step)) * (bottom - MARGIN.top);
  const grid = [0, step, 2 * step].flatMap((count) => [
    svgElement("line", { x1: MARGIN.left, x2: right, y1: y(count), y2: y(count) }),
    svgElement("text", { x: MARGIN.left - 6, y: y(count) + 4, "text-anchor": "end" }, AXIS_FORMAT.format(count)),
  ]);
  return { right, bottom, step, y, grid };
}

/**
 * Returns the lowest of 1, 2, 5, 10, 20 and so on that is at least `value`.
 * @param {number} value
 */
function roundUpToAxisStep(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * ([1, 2, 5].find((factor) => factor * magnitude >= value) ?? 10);
}
