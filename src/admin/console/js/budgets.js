// Shows what each budget has spent, and who is spending it.

import { callApi } from "./api.js";
import { ceilingButtons } from "./budget_actions.js";
import { lookUpLink } from "./customer.js";
import { element, find, setChildren } from "./dom.js";
import { figure, formatEnd, formatNumber, ruleName, shareMeter } from "./format.js";
import { showInPanel } from "./panel.js";
import { Poller } from "./poller.js";
import { Table } from "./table.js";

/** @typedef {import("./api_types").Budget} Budget */

/** With more budgets than this, only the fullest are shown. */
const MAX_ROWS = 50;
const MAX_SPENDERS = 5;

export function showBudgets() {
  const section = find("#budgets", HTMLElement);
  const content = find("[data-content]", HTMLElement, section);
  const table = new Table(content, ["Budget", "Spent", "Spent by", "Resets", ""]);
  const note = content.appendChild(element("p", { className: "hint" }));
  /** @type {Poller<{ budgets: Budget[] }>} */
  const poller = new Poller({ load: () => callApi("budgets"), pauseMs: () => 1000, whileShown: section });
  showInPanel(section, poller, ({ budgets }, age) => {
    const isCut = budgets.length > MAX_ROWS;
    const shown = isCut ? budgets.toSorted((one, other) => fullness(other) - fullness(one)).slice(0, MAX_ROWS) : budgets;
    const rows = shown.map((budget) => ({
      id: JSON.stringify([budget.domain, budget.rule, budget.limit]),
      cells: [
        [ruleName(budget), element("div", { className: "hint" }, budget.limit, budget.key && ` for each ${budget.key}`)],
        spendOf(budget),
        spendersOf(budget),
        figure(budget.reset === null ? "unknown" : formatEnd(budget.reset, age)),
        ceilingButtons(budget, () => poller.refresh()),
      ],
    }));
    table.show(rows, "The policy has no budget.");
    setChildren(note, isCut && `These are the ${MAX_ROWS} fullest of ${formatNumber(budgets.length)} budgets.`);
  });
}

/**
 * Returns the budget's spend, or its highest key's. It is null if that is not known.
 * @param {Budget} budget
 */
function highestSpend({ key, spent, spenders, spenders_complete }) {
  if (!key) return spent;
  return spenders?.[0]?.spent ?? (spenders && spenders_complete ? 0 : null);
}

/** @param {Budget} budget */
const fullness = (budget) => (budget.ceiling ? (highestSpend(budget) ?? 0) / budget.ceiling : 1);

/** @param {Budget} budget */
function spendOf(budget) {
  const { key, ceiling, policy_ceiling, spenders } = budget;
  const [spent, leased] = [highestSpend(budget), key ? spenders?.[0]?.leased : budget.leased];
  if (spent === null) return element("span", { className: "caution" }, "Spend unknown");
  const change = ceiling === 0 ? "Tripped" : ceiling > policy_ceiling ? "Raised" : "Lowered";
  return [
    figure(`${formatNumber(spent)} of ${formatNumber(ceiling)}`),
    key && element("small", {}, " at the highest"),
    shareMeter(fullness(budget), "Share spent"),
    Boolean(leased) && element("div", { className: "hint" }, `${formatNumber(leased ?? 0)} more leased, not spent`),
    ceiling !== policy_ceiling &&
      element("div", { className: ceiling ? "caution" : "bad" }, `${change}; the policy has ${formatNumber(policy_ceiling)}`),
  ];
}

/** @param {Budget} budget */
function spendersOf({ key, spenders, spenders_complete }) {
  if (spenders === null) return null;
  const entries = spenders
    .slice(0, MAX_SPENDERS)
    .map((spender) => element("li", {}, lookUpLink(spender), " ", element("b", {}, figure(formatNumber(spender.spent)))));
  const isSearching = Boolean(key) && !spenders_complete;
  const remark = isSearching ? "Still searching the store" : !key && entries.length > 0 && "As running instances charged it, before refunds and resets";
  return [entries.length > 0 && element("ul", {}, ...entries), remark && element("small", {}, remark)];
}
