// Answers "what about this customer?" from one search.

import { ApiError, SLOW_CALL_TIMEOUT_MS, callApi } from "./api.js";
import { askToBlock } from "./block.js";
import { history, showChangesOf } from "./changes.js";
import { HARMLESS_EFFECTS, HEADINGS, customerRows, isCounterOf } from "./customer_rows.js";
import { button, element, find, onSubmit, setChildren } from "./dom.js";
import { explainClient, hideExplanation } from "./explain.js";
import { clientLabel, formatAge, formatCount, formatDuration, formatNumber, formatRule, word } from "./format.js";
import { hideMessages, showMessagesOf } from "./messages.js";
import { goToView } from "./navigation.js";
import { showInPanel } from "./panel.js";
import { changeButton } from "./permissions.js";
import { Poller, pauseAfterScan } from "./poller.js";
import { Table } from "./table.js";
import { showWindows } from "./windows.js";

/** @typedef {import("./api_types").Client} Client */
/** @typedef {import("./api_types").Customer & Client & { attributes: Record<string, string> }} Customer */
/** @typedef {import("./api_types").SearchResult} SearchResult */
/** @typedef {import("./api_types").SearchRequest} SearchRequest */
/** @typedef {SearchResult & { readings: Client[], customers: Customer[] }} Findings */

const [section, queryInput] = [find("#records", HTMLElement), find("#query", HTMLInputElement)];
const windowsSection = find("#windows", HTMLElement);
const recordTable = new Table(find("#record-table", HTMLElement), HEADINGS);
const readingTable = new Table(find("#reading-table", HTMLElement), ["Searched as", "Domain", ""]);

/** @type {SearchRequest} */
let request = { query: "" };
const result = new Poller({ load: loadFindings, pauseMs: pauseAfterScan, whileShown: section });
/** A change to a row also adds to the history. */
const list = { refresh: async () => void (await Promise.all([result.refresh(), history.refresh()])), notify: () => result.notify() };

export function startCustomerSearch() {
  onSubmit(find("#search", HTMLFormElement), () => search({ query: queryInput.value }));
  const summary = find("#customer-summary", HTMLElement);
  addEventListener("resize", () => {
    summary.style.height = "";
    result.notify();
  });
  showInPanel(section, result, (found, age) => {
    summary.style.height = recordTable.isInUse ? `${summary.getBoundingClientRect().height}px` : "";
    setChildren(find("#customer-verdict", HTMLElement), verdictOf(found, age));
    setChildren(find("#customer-plans", HTMLElement), ...found.customers.flatMap(planLines));
    setChildren(find("#customer-notes", HTMLElement), ...notesOn(found, age));
    recordTable.show(customerRows(found.records, found.customers, { age, list }), "");
    readingTable.show(found.readings.map(readingRow), "");
    windowsSection.hidden = retainedLimits(found).length === 0;
    showChangesOf(found.customers);
    showMessagesOf(found.clients);
  });
  showInPanel(windowsSection, result, (found) => showWindows(retainedLimits(found)));
}

/** @param {Findings} found */
const retainedLimits = ({ customers }) => customers.flatMap(({ limits }) => limits).filter(({ windows }) => windows?.length);

/**
 * Searches, and reads the limits under each reading of the query. If something is stored under some readings, the
 * others are dropped.
 * @returns {Promise<Findings>}
 */
async function loadFindings() {
  /** @type {SearchResult} */
  const found = await callApi("search", { body: request, timeoutMs: SLOW_CALL_TIMEOUT_MS });
  const all = await Promise.all(found.clients.map(async (client) => ({ client, customer: await loadCustomer(client) })));
  const known = all.filter(({ client, customer }) => client.has_records || customer?.stored);
  // A balance of zero refuses anybody, so only a reading under which something is stored rules out a masked one.
  const isInDoubt = !all.some(({ customer }) => customer?.stored);
  const shown = all.filter((one) => known.length === 0 || known.includes(one) || (isInDoubt && isMasked(one.client)));
  const readings = shown.map(({ client }) => client);
  return withoutOtherReadings({ ...found, readings, customers: shown.flatMap(({ customer }) => customer ?? []) });
}

/**
 * Any text reads as an API key with a starting balance. So if a customer is stored, the limits that the text would have
 * under another attribute are dropped.
 * @param {Findings} found
 * @returns {Findings}
 */
function withoutOtherReadings(found) {
  const namesOf = (/** @type {Customer} */ { attributes }) => Object.keys(attributes).join();
  const storedNames = found.customers.filter(({ stored }) => stored).map(namesOf);
  const others = found.customers.filter((customer) => storedNames.length > 0 && !storedNames.includes(namesOf(customer)));
  const otherLimits = others.flatMap(({ limits }) => limits);
  return {
    ...found,
    customers: found.customers.filter((customer) => !others.includes(customer)),
    records: found.records.filter((record) => !otherLimits.some((limit) => isCounterOf(record, limit))),
  };
}

/**
 * A masked value may be private, and reading its limits would send it to the store as plain text.
 * @param {Client} client
 * @returns {Promise<?Customer>}
 */
async function loadCustomer(client) {
  const { domain, attributes } = client;
  if (attributes === null || isMasked(client)) return null;
  try {
    return { ...client, ...(await callApi("customer", { body: { domain, attributes }, timeoutMs: SLOW_CALL_TIMEOUT_MS })) };
  } catch (error) {
    // A search also takes values that name no one customer, such as a network.
    if (error instanceof ApiError && error.status === 400) return null;
    throw error;
  }
}

/** @param {Client} client */
const isMasked = ({ label }) => label.endsWith("=****");

/**
 * Returns a button that searches for a client that another view has listed.
 * @param {{ label: string, key: string }} client
 */
export const lookUpButton = ({ label, key }) => (key ? button("Look up", () => lookUp(key), label) : null);

/**
 * Returns a client's label, which searches for the client when it is clicked.
 * @param {{ label: string, key: string }} client
 */
export function lookUpLink(client) {
  const link = lookUpButton(client);
  link?.classList.add("link");
  link?.replaceChildren(clientLabel(client.label));
  return link ?? clientLabel(client.label);
}

/** @param {string} key */
function lookUp(key) {
  queryInput.value = key;
  queryInput.focus();
  search({ key });
}

/** @param {SearchRequest} newRequest */
function search(newRequest) {
  request = newRequest;
  [section.hidden, find("#search-hint", HTMLElement).hidden] = [false, true];
  recordTable.clear();
  readingTable.clear();
  hideExplanation();
  hideMessages();
  showChangesOf([]);
  windowsSection.hidden = true;
  goToView("customer");
  result.restart();
}

/**
 * @param {Findings} found
 * @param {number} age
 */
function verdictOf({ clients, customers, refusals, records, complete }, age) {
  /** @type {(tone: string, text: string) => HTMLElement} */
  const verdict = (tone, text) => element("span", { className: tone }, text);
  const cutShort = "The search stopped at its limit, so there may be more. Add another value, as in login=bob ip=198.51.100.7.";
  const refusing = records.filter(({ effect }) => !HARMLESS_EFFECTS.includes(effect));
  if (refusing.length > 0) {
    const [longest] = refusing.toSorted((one, other) => (other.ends_in ?? Infinity) - (one.ends_in ?? Infinity));
    const cause = longest.rule ? formatRule(longest) : `a block in ${longest.domain}`;
    const isBalance = customers.some(({ limits }) => limits.some((limit) => limit.is_balance && isCounterOf(longest, limit)));
    const endless = isBalance ? "until the balance is topped up" : "with no end";
    const wait = longest.ends_in === null ? endless : `for ${formatDuration(longest.ends_in - age)}`;
    const length = longest.in_flight ? "until a request in flight ends" : wait;
    const others = refusing.length > 1 ? `, and by ${formatNumber(refusing.length - 1)} more below` : "";
    const verb = longest.effect === "challenge" ? "Challenged" : "Refused";
    const names = longest.depends_on.join(" and ");
    const caveat = names && ` That depends on the request's ${names}, so it may not be this customer.`;
    return verdict("bad", `${verb} by ${cause}, ${length}${others}.${caveat}${complete ? "" : ` ${cutShort}`}`);
  }
  if (!complete) return verdict("caution", cutShort);
  if (clients.length === 0) return verdict("caution", "No attribute of the policy can have this value.");
  if (clients.some(({ label }) => /=#[0-9a-f]{8}/.test(label))) {
    return verdict("caution", "A digest cannot be tried against rules on a country, a line type or a list. Search by the value itself.");
  }
  // The search does not call it a refusal if a balance was never topped up and only some requests need it.
  const empty = customers.flatMap(({ limits }) => limits).find(({ is_balance, remaining }) => is_balance && remaining === 0);
  if (empty && !customers.some(({ stored }) => stored) && records.every(({ used }) => !used)) {
    return verdict("caution", `Nothing is stored about this customer, so the balance of ${formatRule(empty)} is empty. Check the spelling.`);
  }
  if (empty) return verdict("caution", `The balance of ${formatRule(empty)} is empty. No other limit refuses the customer now.`);
  if (refusals.some(({ shadow }) => !shadow)) {
    return verdict("caution", "This customer was refused lately, but nothing that is stored refuses them now.");
  }
  if (refusals.length > 0) {
    return verdict("caution", `Nothing refuses this customer now. In shadow mode, ${formatRule(refusals[0])} would have refused them lately.`);
  }
  if (records.length === 0 && clients.some(({ messages }) => messages)) return verdict("good", "Nothing refuses this number now.");
  if (customers.some(({ stored }) => stored)) return verdict("good", "None of these refuses the customer now.");
  if (records.length === 0) return verdict("", "Nothing is stored about this customer. Check the spelling, or search by address.");
  if (records.every(({ shared }) => shared)) {
    return verdict("", "Nothing is stored about this customer alone. What they share with others does not refuse them.");
  }
  return verdict("good", "None of these refuses the customer now.");
}

/** @param {Customer} customer */
function planLines({ label, domain, plans }) {
  return plans.map(({ attribute, name, known }) => {
    const subject = [`The ${attribute} of `, clientLabel(label), ` in ${domain} is `];
    const answer = element("b", {}, word(known ? (name ?? "the default") : "not known"));
    return element("li", {}, ...subject, answer, known ? "." : ": no counter has recorded it, so the limits below may not be theirs.");
  });
}

/**
 * @param {Findings} found
 * @param {number} age
 */
function notesOn({ clients, customers, refusals }, age) {
  const exemptions = clients
    .filter(({ exempt }) => exempt)
    .map(({ domain }) => `On the “allow” list of ${domain}, so only budgets and blocks apply there.`);
  const omissions = customers
    .filter(({ omitted }) => omitted > 0)
    .map(({ domain, omitted }) => `${formatCount(omitted, "other limit")} of ${domain} left out. \`tidegate inspect\` lists all.`);
  const recent = refusals.map((refusal) => {
    const count = `${formatCount(refusal.last_5m, "time")} in five minutes`;
    const event = refusal.shadow ? `In shadow mode, ${formatRule(refusal)} would have refused` : `Refused by ${formatRule(refusal)}`;
    const text = `${event} ${count}, last ${formatAge(refusal.age + age)}, as `;
    return element("li", {}, text, clientLabel(refusal.label));
  });
  return [...[...exemptions, ...omissions].map((text) => element("li", {}, text)), ...recent];
}

/** @param {Client} client */
function readingRow(client) {
  const { domain, label, attributes } = client;
  const key = Object.entries(attributes ?? {}).map((pair) => pair.map(encodeURIComponent).join("="));
  const actions = attributes && [
    isMasked(client) && lookUpButton({ label, key: key.join(",") }),
    button("Explain", () => explainClient(domain, attributes), label),
    changeButton("Block…", () => askToBlock({ domain, attributes }, list.refresh), label),
  ];
  return { id: JSON.stringify([domain, label]), cells: [clientLabel(label), word(domain), actions] };
}
