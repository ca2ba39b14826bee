// Sets and clears one customer's own amount of a limit, after a confirmation.

import { SLOW_CALL_TIMEOUT_MS, callApi } from "./api.js";
import { confirmAction } from "./confirm.js";
import { element } from "./dom.js";
import { formatAmount, formatDuration, formatRule } from "./format.js";
import { changeButton } from "./permissions.js";

/** @typedef {import("./api_types").CustomerLimit} CustomerLimit */

/** @param {CustomerLimit} limit */
const nameOf = (limit) => `${formatRule(limit)} (${limit.limit}) for ${limit.label}`;

/**
 * @param {CustomerLimit} limit
 * @param {object} change
 * @returns {Promise<import("./api_types").OverrideResult>}
 */
function changeOverride({ domain, rule, attributes, limit }, change) {
  return callApi("override", { body: { domain, rule, attributes, limit, ...change }, timeoutMs: SLOW_CALL_TIMEOUT_MS });
}

/**
 * @param {CustomerLimit} limit
 * @param {boolean} isNewCustomer
 * @param {() => void} onChange
 */
export function overrideButton(limit, isNewCustomer, onChange) {
  const warning = isNewCustomer ? " Nothing is stored about this customer yet, so check the spelling." : "";
  const ask = () => {
    const amount = element("input", { name: "to", required: true, autocomplete: "off", autocapitalize: "off" });
    const duration = element("input", { name: "for", autocomplete: "off", autocapitalize: "off", placeholder: "Until it is cleared" });
    confirmAction({
      title: `Override ${nameOf(limit)}?`,
      text: `The limit is ${limit.own_limit} now. An override outranks the plan, and keeps the count.${warning}`,
      fields: { "New amount, such as 5000, 1M or unlimited": amount, "For, such as 12h or 7d (optional)": duration },
      verb: "Override",
      action: async (reason) => {
        const { override, tripped } = await changeOverride(limit, { to: amount.value.trim(), for: duration.value.trim() || null, reason });
        onChange();
        const length = override.ends_in === null ? "until it is cleared" : `for ${formatDuration(override.ends_in)}`;
        const caveat = tripped ? " The budget is tripped, so it still refuses this customer." : "";
        return `Set ${nameOf(limit)} to ${formatAmount(override.to)}, ${length}.${caveat}`;
      },
    });
  };
  // A button whose label is unchanged keeps its old action, so the label has the numbers that the dialog shows.
  return changeButton("Override…", ask, `${nameOf(limit)}, now ${limit.own_limit}${isNewCustomer ? ", a new customer" : ""}`);
}

/**
 * @param {CustomerLimit} limit
 * @param {() => void} onChange
 */
export function clearOverrideButton(limit, onChange) {
  const inPolicy = formatAmount(limit.policy_amount);
  const ask = () =>
    confirmAction({
      title: `Clear the override of ${nameOf(limit)}?`,
      text: `The amount goes back to the policy's ${inPolicy}. The count stays.`,
      verb: "Clear override",
      action: async (reason) => {
        await changeOverride(limit, { clear: true, reason });
        onChange();
        return `Cleared the override of ${nameOf(limit)}.`;
      },
    });
  return changeButton("Clear override…", ask, `of ${nameOf(limit)}, back to ${inPolicy}`);
}
