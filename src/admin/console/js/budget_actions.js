// Raises, trips and restores a budget's ceiling, after a confirmation.

import { SLOW_CALL_TIMEOUT_MS, callApi } from "./api.js";
import { confirmAction } from "./confirm.js";
import { button, element } from "./dom.js";
import { formatNumber, formatRule } from "./format.js";

/** @typedef {import("./api_types").Budget} Budget */

/**
 * @param {Budget} budget
 * @param {() => void} onChange
 */
export function ceilingButtons(budget, onChange) {
  const { domain, rule, limit, key, ceiling, policy_ceiling } = budget;
  const name = `${formatRule(budget)} (${limit})`;
  const reach = `${key ? `for every ${key}, ` : ""}until the budget's window ends`;
  /** @param {string} newCeiling */
  const setCeiling = async (newCeiling) => {
    const body = { domain, rule, limit, ceiling: newCeiling };
    /** @type {{ budgets: Budget[] }} */
    const { budgets } = await callApi("budget", { body, timeoutMs: SLOW_CALL_TIMEOUT_MS });
    onChange();
    return `The ceiling of ${name} is now ${formatNumber(budgets[0].ceiling)}.`;
  };

  const raise = () => {
    const amount = element("input", { name: "ceiling", required: true, inputMode: "decimal" });
    const raiseTo = async () => {
      const text = amount.value.trim();
      if (Number(text) <= ceiling) throw new Error(`Give the whole new ceiling, which must be above ${formatNumber(ceiling)}.`);
      return setCeiling(text);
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
      action: () => setCeiling("0"),
    });
  const restore = () =>
    confirmAction({
      title: `Restore ${name}?`,
      text: `The ceiling goes back to the policy's ${formatNumber(policy_ceiling)}.`,
      verb: "Restore",
      action: () => setCeiling("policy"),
    });
  // A button whose label is unchanged keeps its old action, so the labels have the numbers that the actions use.
  return [
    button("Raise…", raise, `${name} from ${ceiling}`),
    ceiling > 0 && button("Trip…", trip, name),
    ceiling !== policy_ceiling && button("Restore…", restore, `${name} to ${policy_ceiling}`),
  ];
}
