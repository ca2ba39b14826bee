// Raises, trips and restores a budget's ceiling, after a confirmation.

import { SLOW_CALL_TIMEOUT_MS, callApi } from "./api.js";
import { confirmAction } from "./confirm.js";
import { element } from "./dom.js";
import { formatNumber, formatRule } from "./format.js";
import { changeButton } from "./permissions.js";

/** @typedef {import("./api_types").Budget} Budget */

/**
 * @param {Budget} budget
 * @param {() => void} onChange
 */
export function ceilingButtons(budget, onChange) {
  const { domain, rule, limit, key, ceiling, policy_ceiling } = budget;
  const name = `${formatRule(budget)} (${limit})`;
  const reach = `${key ? `for every ${key}, ` : ""}until the budget's window ends`;
  /** @type {(newCeiling: string, reason: ?string) => Promise<string>} */
  const setCeiling = async (newCeiling, reason) => {
    const body = { domain, rule, limit, ceiling: newCeiling, reason };
    /** @type {{ budgets: Budget[] }} */
    const { budgets } = await callApi("budget", { body, timeoutMs: SLOW_CALL_TIMEOUT_MS });
    onChange();
    return `The ceiling of ${name} is now ${formatNumber(budgets[0].ceiling)}.`;
  };

  const raise = () => {
    const amount = element("input", { name: "ceiling", required: true, inputMode: "decimal" });
    const raiseTo = async (/** @type {?string} */ reason) => {
      const text = amount.value.trim();
      if (Number(text) <= ceiling) throw new Error(`Give the whole new ceiling, which must be above ${formatNumber(ceiling)}.`);
      return setCeiling(text, reason);
    };
    confirmAction({
      title: `Raise ${name}?`,
      text: `The ceiling is ${formatNumber(ceiling)} now. The new one holds ${reach}.`,
      fields: { "New ceiling": amount },
      verb: "Raise",
      action: raiseTo,
    });
  };
  const trip = () =>
    confirmAction({
      title: `Trip ${name}?`,
      text: `The ceiling becomes 0 ${reach}. Every request that would spend from it is then over the limit.`,
      verb: "Trip",
      action: (reason) => setCeiling("0", reason),
    });
  const restore = () =>
    confirmAction({
      title: `Restore ${name}?`,
      text: `The ceiling goes back to the policy's ${formatNumber(policy_ceiling)}.`,
      verb: "Restore",
      action: (reason) => setCeiling("policy", reason),
    });
  // A button whose label is unchanged keeps its old action, so the labels have the numbers that the actions use.
  return [
    changeButton("Raise…", raise, `${name} from ${ceiling}`),
    ceiling > 0 && changeButton("Trip…", trip, name),
    ceiling !== policy_ceiling && changeButton("Restore…", restore, `${name} to ${policy_ceiling}`),
  ];
}
