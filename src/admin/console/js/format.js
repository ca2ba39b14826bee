// Formats numbers, times, rules and clients in the same way for every view.

import { element } from "./dom.js";

const NUMBER_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 6 });
/** @type {[string, number][]} */
const TIME_UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];
/** Up to this many seconds, a time is given in seconds alone, as `Retry-After` gives it. */
const MAX_PLAIN_SECONDS = 99;

/** @param {number} value */
export const formatNumber = (value) => NUMBER_FORMAT.format(value);

/** @param {number | "unlimited" | null} amount The API gives an amount without a limit as a text or as null. */
export const formatAmount = (amount) => (typeof amount === "number" ? formatNumber(amount) : "unlimited");

/**
 * @param {number} count
 * @param {string} noun
 */
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

/**
 * Gives a duration in its two largest units, as in `2 h 5 min`. A number never wraps away from its unit.
 * @param {number} seconds
 */
export function formatDuration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole <= MAX_PLAIN_SECONDS) return `${whole}\u00a0s`;
  const first = TIME_UNITS.findIndex(([, length]) => whole >= length);
  const [[unit, length], [nextUnit, nextLength]] = TIME_UNITS.slice(first);
  const rest = Math.floor((whole % length) / nextLength);
  return `${Math.floor(whole / length)}\u00a0${unit}${rest ? ` ${rest}\u00a0${nextUnit}` : ""}`;
}

/** @param {number} seconds */
export const formatAge = (seconds) => (seconds < 2.5 ? "just now" : `${formatDuration(seconds)} ago`);

/**
 * @param {?number} seconds The server gave this time, where null means never.
 * @param {number} age The server's answer is this old.
 */
export function formatEnd(seconds, age) {
  if (seconds === null) return "never";
  return seconds - age < 0.5 ? "by now" : `in ${formatDuration(seconds - age)}`;
}

/**
 * Gives an RFC 3339 time to the second, in the time zone that it was written in.
 * @param {string} time
 */
export const formatTime = (time) => time.slice(0, 19).replace("T", " ");

/** @param {string} text */
export const word = (text) => element("span", { className: "word" }, text);

/** @param {string} text */
export const figure = (text, className = "") => element("span", { className: `figure ${className}` }, text);

/**
 * @param {number} share The meter is full at 1.
 * @param {string} ariaLabel
 */
export const shareMeter = (share, ariaLabel) => element("meter", { low: 0.5, high: 0.8, optimum: 0, value: share, ariaLabel });

/** @param {{ domain: string, rule: ?string }} row */
export const formatRule = ({ domain, rule }) => (rule ? `${domain} / ${rule}` : domain);

/** @param {{ domain: string, rule: ?string }} row */
export function ruleName({ domain, rule }) {
  return rule ? element("span", {}, word(`${domain} /`), " ", word(rule)) : word(domain);
}

/**
 * Shows a client's label, which may wrap between its values and before a digest.
 * @param {string} label
 */
export function clientLabel(label) {
  if (!label) return element("span", {}, "everybody");
  const parts = label.split(/(?<=,)|(?<!=)(?=#[0-9a-f]{8}\b)/);
  const classOf = (/** @type {string} */ part) => (part.startsWith("#") ? "word digest" : "word");
  return element("code", {}, ...parts.map((part) => element("span", { className: classOf(part) }, part)));
}
