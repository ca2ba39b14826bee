// Shows the fleet's health in the header, and a warning when the figures cannot be trusted.

import { messageOf } from "./api.js";
import { element, find, setChildren } from "./dom.js";
import { formatCount } from "./format.js";

/** @typedef {import("./api_types").Fleet} Fleet */
/** @typedef {[tone: "good" | "caution" | "bad", text: string]} Finding */

const [healthList, warning] = [find("#health", HTMLElement), find("#warning", HTMLElement)];

/** @param {import("./poller.js").Poller<Fleet>} fleet */
export function showHealth(fleet) {
  fleet.subscribe(() => {
    const { value, error, isStale } = fleet;
    /** @type {Finding[]} */
    const findings = error || isStale ? [["bad", "Health unknown"]] : value ? findingsOf(value) : [];
    setChildren(healthList, ...findings.map(([tone, text]) => element("li", { className: tone }, text)));

    const text = error ? describeLostContact(error, value) : value && describeStoreFailure(value);
    warning.hidden = !text;
    setChildren(warning, text);
    for (const label of document.querySelectorAll("[data-scope]")) setChildren(label, value && describeScope(value));
  });
}

/**
 * @param {unknown} error
 * @param {?Fleet} lastFleet
 */
function describeLostContact(error, lastFleet) {
  return `${messageOf(error)}${lastFleet ? " Nothing on this page is live: each part says how old it is." : ""}`;
}

/** @param {Fleet} fleet */
function describeStoreFailure({ store_error }) {
  if (store_error === null) return null;
  return `This instance cannot read Redis, so spend and bans are unknown, and the rates are its own. Cause: ${store_error}.`;
}

/** @param {Fleet} fleet */
function describeScope({ store, store_error, instances, unreported_instances }) {
  if (store === "memory" || store_error !== null) return "this instance only";
  const running = instances.filter(({ state }) => state !== "silent");
  const [included, total] = [running.filter(({ figures }) => figures === "included").length, running.length + unreported_instances];
  return included === total ? formatCount(total, "instance") : `only ${included} of ${total} instances`;
}

/**
 * @param {Fleet} fleet
 * @returns {Finding[]}
 */
function findingsOf({ store, store_error, instances }) {
  const running = instances.filter(({ state }) => state !== "silent");
  const [silent, cutOff] = [instances.length - running.length, running.filter(({ store_up }) => !store_up).length];
  const failedReloads = running.filter(({ reload_failed }) => reload_failed).length;
  const policies = new Set(running.map(({ policy_digest }) => policy_digest)).size;

  /** @type {Finding[]} */
  const findings = [];
  if (store === "memory") findings.push(["good", "Counting in memory"]);
  else if (store_error !== null) findings.push(["bad", "Redis is down"]);
  else if (cutOff) findings.push(["bad", `Redis fails for ${formatCount(cutOff, "instance")}`]);
  else findings.push(["good", "Redis is up"]);

  if (store_error !== null) findings.push(["caution", "Other instances unknown"]);
  else if (store === "redis") findings.push(["good", `${formatCount(running.length, "instance")} reporting`]);
  if (silent) findings.push(["bad", `${formatCount(silent, "instance")} silent`]);

  if (failedReloads) findings.push(["bad", `Reload failed on ${formatCount(failedReloads, "instance")}`]);
  if (policies > 1) findings.push(["caution", `${policies} different policies`]);
  if (!failedReloads && policies === 1) findings.push(["good", "Policy is current"]);
  return findings;
}
