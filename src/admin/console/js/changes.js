// Lists what operators have changed for the customer that was searched for.

import { SLOW_CALL_TIMEOUT_MS, callApi } from "./api.js";
import { element, find, setChildren } from "./dom.js";
import { clientLabel, figure, formatTime, ruleName, word } from "./format.js";
import { showInPanel } from "./panel.js";
import { Poller, pauseAfterScan } from "./poller.js";
import { Table } from "./table.js";

const MAX_ROWS = 20;

const section = find("#changes", HTMLElement);
const table = new Table(find("#change-table", HTMLElement), ["Time", "Change", "Rule", "Key", "Before", "After", "Reason"]);

/** @type {{ domain: string, attributes: Record<string, string> }[]} */
let requests = [];
/** @type {Poller<import("./api_types").HistoryPage[]>} */
export const history = new Poller({
  load: () => Promise.all(requests.map((body) => callApi("history", { body, timeoutMs: SLOW_CALL_TIMEOUT_MS }))),
  pauseMs: pauseAfterScan,
  whileShown: section,
});

showInPanel(section, history, (pages) => {
  const changes = pages.flatMap(({ changes }) => changes).toSorted((one, other) => Date.parse(other.at) - Date.parse(one.at));
  const isCut = changes.length > MAX_ROWS || pages.some(({ next }) => next !== null);
  table.show(changes.slice(0, MAX_ROWS).map(changeRow), isCut ? "None among the latest changes." : "None.");
  setChildren(find("#change-note", HTMLElement), isCut && "`tidegate history` goes further back.");
});

/** @param {typeof requests} customers */
export function showChangesOf(customers) {
  const wanted = customers.map(({ domain, attributes }) => ({ domain, attributes }));
  if (JSON.stringify(wanted) === JSON.stringify(requests)) return;
  [requests, section.hidden] = [wanted, wanted.length === 0];
  table.clear();
  history.restart();
}

/**
 * @param {import("./api_types").Change} change
 * @param {number} index
 */
function changeRow(change, index) {
  const { at, kind, limit, label, before, after, id, reason } = change;
  return {
    id: String(index),
    cells: [
      figure(formatTime(at)),
      [word(kind), id && element("div", { className: "hint" }, word(id))],
      [ruleName(change), limit && element("div", { className: "hint" }, limit)],
      clientLabel(label),
      before && word(before),
      after && word(after),
      reason && word(reason),
    ],
  };
}
