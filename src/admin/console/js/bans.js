// Lists bans, blocks and code locks, with a filter, an order and pages.

import { SLOW_CALL_TIMEOUT_MS, callApi } from "./api.js";
import { askToBlock } from "./block.js";
import { lookUpLink } from "./customer.js";
import { element, find, onClick, setChildren } from "./dom.js";
import { figure, formatEnd, formatNumber, formatRule, ruleName, word } from "./format.js";
import { KINDS, liftButton } from "./lift.js";
import { PAGE_SIZE, Pager } from "./pager.js";
import { showInPanel } from "./panel.js";
import { Poller, pauseAfterScan } from "./poller.js";
import { Table } from "./table.js";

/** @typedef {import("./api_types").Ban} Ban */
/** @typedef {{ bans: Ban[], isComplete: boolean }} BanList */

/** The page stops reading once it has this many. The customer search has no such limit. */
const MAX_LOADED_BANS = 10000;

const compareText = new Intl.Collator("en", { numeric: true }).compare;
/** @param {Ban} ban */
const endOf = ({ ends_in }) => ends_in ?? Number.MAX_SAFE_INTEGER;
/** @type {Record<string, (one: Ban, other: Ban) => number>} */
const ORDERS = {
  endsLast: (one, other) => endOf(other) - endOf(one),
  endsFirst: (one, other) => endOf(one) - endOf(other),
  rule: (one, other) => compareText(formatRule(one), formatRule(other)),
  client: (one, other) => compareText(one.label, other.label),
};

const section = find("#ban-list", HTMLElement);
const [filterInput, orderSelect] = [find("#ban-filter", HTMLInputElement), find("#ban-order", HTMLSelectElement)];
const banList = new Poller({ load: loadBans, pauseMs: pauseAfterScan, whileShown: find("#app", HTMLElement) });

export function showBans() {
  const content = find("[data-content]", HTMLElement, section);
  const pager = new Pager(content, () => {
    table.clear();
    selection = null;
    banList.notify();
  });
  const table = new Table(content, ["Client", "Kind", "Rule", "Ends", ""]);
  const note = content.appendChild(element("p", { className: "caution" }));
  /** @type {?{ from: BanList, bans: Ban[] }} A long list is sorted only when it or the user's choice changes. */
  let selection = null;

  showInPanel(section, banList, (list, age) => {
    if (selection?.from !== list) selection = { from: list, bans: filterAndSort(list.bans) };
    pager.show(selection.bans.length);
    const rows = selection.bans.slice(pager.offset, pager.offset + PAGE_SIZE).map((ban) => rowOf(ban, age));
    table.show(rows, list.bans.length ? "None matches the filter. To find a phone number, login or API key, use Find." : "None.");
    setChildren(note, !list.isComplete && "There are more than these. Find still looks through all, and `tidegate bans` lists them.");
  });
  banList.subscribe(() => setChildren(find("#ban-count", HTMLElement), countLabel()));
  filterInput.oninput = orderSelect.onchange = () => pager.goTo(0);
  find("#refresh-bans", HTMLButtonElement).onclick = () => banList.refresh();
  onClick(find("#new-block", HTMLButtonElement), () => askToBlock(null, () => banList.refresh()));
}

/** @returns {Promise<BanList>} */
async function loadBans() {
  /** @type {Map<string, Ban>} A scan may return a ban twice. */
  const bans = new Map();
  /** @type {?string} */
  let cursor = null;
  do {
    const route = cursor === null ? "bans" : `bans?${new URLSearchParams({ cursor })}`;
    /** @type {import("./api_types").BansPage} */
    const page = await callApi(route, { timeoutMs: SLOW_CALL_TIMEOUT_MS });
    page.bans.forEach((ban) => bans.set(ban.id, ban));
    cursor = page.next;
  } while (cursor !== null && bans.size < MAX_LOADED_BANS);
  return { bans: [...bans.values()], isComplete: cursor === null };
}

function countLabel() {
  const { value, error, isStale } = banList;
  if (error || isStale) return "(?)";
  return value && `(${formatNumber(value.bans.length)}${value.isComplete ? "" : "+"})`;
}

/** @param {Ban[]} bans */
function filterAndSort(bans) {
  const words = filterInput.value.toLowerCase().split(/\s+/);
  const matching = bans.filter((ban) => {
    const text = `${ban.label} ${KINDS[ban.kind].noun} ${formatRule(ban)}`.toLowerCase();
    return words.every((wanted) => text.includes(wanted));
  });
  return matching.sort((one, other) => ORDERS[orderSelect.value](one, other) || ORDERS.client(one, other));
}

/**
 * @param {Ban} ban
 * @param {number} age
 */
function rowOf(ban, age) {
  const end = [figure(formatEnd(ban.ends_in, age)), ban.needs_previous_secret && element("small", {}, " under the old secret")];
  const unused = ban.unused && element("div", { className: "hint" }, "Refuses nothing: the policy no longer has this ban");
  const rule = [ruleName(ban), unused, ban.kind === "block" && element("small", {}, " by an operator")];
  return {
    id: ban.id,
    cells: [lookUpLink(ban), word(KINDS[ban.kind].noun), rule, end, liftButton(ban, banList)],
  };
}
