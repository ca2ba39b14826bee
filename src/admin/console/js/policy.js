// Shows the loaded policy as it was written.

import { callApi } from "./api.js";
import { element, find } from "./dom.js";
import { figure, formatNumber, ruleName, word } from "./format.js";
import { Pager } from "./pager.js";
import { showInPanel } from "./panel.js";
import { Poller } from "./poller.js";
import { Table } from "./table.js";

export function showPolicy() {
  const [section, filterInput] = [find("#loaded-policy", HTMLElement), find("#rule-filter", HTMLInputElement)];
  const content = find("[data-content]", HTMLElement, section);
  const domainTable = new Table(content, ["Domain", "Digest", "Rules", "Lists"]);
  const pager = new Pager(content, async () => {
    await policy.refresh();
    ruleTable.clear();
    policy.notify();
  });
  const ruleTable = new Table(content, ["Rule", "Settings", "Limits"]);
  /** @type {Poller<import("./api_types").PolicyPage>} */
  const policy = new Poller({
    load: () => callApi(`policy?${new URLSearchParams({ search: filterInput.value.trim(), offset: String(pager.offset) })}`),
    pauseMs: () => 2000,
    whileShown: section,
  });
  filterInput.oninput = () => pager.goTo(0);

  showInPanel(section, policy, ({ domains, rules, total }) => {
    const domainRows = domains.map(({ name, digest, rule_count, block, allow }) => ({
      id: name,
      cells: [
        word(name),
        element("code", { className: "figure" }, digest),
        figure(formatNumber(rule_count)),
        yamlLines([block && `block: ${block}`, allow && `allow: ${allow}`]),
      ],
    }));
    const ruleRows = rules.map(({ domain, name, settings, limits }) => ({
      id: JSON.stringify([domain, name]),
      cells: [ruleName({ domain, rule: name }), yamlLines(settings.map(({ name, value }) => `${name}: ${value}`)), yamlLines(limits)],
    }));
    domainTable.show(domainRows, "No policy is loaded.");
    pager.show(total);
    ruleTable.show(ruleRows, "No rule matches.");
  });
}

/**
 * Shows lines of YAML, which may wrap only at their spaces.
 * @param {(?string)[]} lines
 */
function yamlLines(lines) {
  const wrapAtSpaces = (/** @type {string} */ line) => line.split(" ").flatMap((part) => [word(part), " "]);
  return lines.flatMap((line) => (line ? [element("div", {}, element("code", {}, ...wrapAtSpaces(line)))] : []));
}
