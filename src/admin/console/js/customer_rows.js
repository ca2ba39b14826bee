// Builds the rows of a customer's table. A limit and the counter that the search has found for it share one row.

import { element } from "./dom.js";
import { clientLabel, figure, formatAmount, formatEnd, formatNumber, ruleName, shareMeter, word } from "./format.js";
import { KINDS, liftButton } from "./lift.js";
import { clearOverrideButton, overrideButton } from "./override.js";
import { topUpButton } from "./top_up.js";

/** @typedef {import("./api_types").ClientRecord} ClientRecord */
/** @typedef {import("./api_types").Customer} Customer */
/** @typedef {import("./api_types").CustomerLimit} CustomerLimit */
/** @typedef {import("./table.js").Row} Row */
/** @typedef {{ age: number, list: import("./lift.js").RecordList }} RowContext */

export const HEADINGS = ["Kind", "Rule", "Key", "Used", "Effect", "Ends", ""];
/** A request passes in spite of these effects. */
export const HARMLESS_EFFECTS = [null, "tag", "shadow"];

/** @param {import("./dom.js").Child[]} children */
const hint = (...children) => element("div", { className: "hint" }, ...children);

/**
 * @param {ClientRecord} record
 * @param {CustomerLimit} limit
 */
export function isCounterOf(record, { domain, rule, key, limit, own_limit, counter_id }) {
  // The search does not know a plan that only an ended window has recorded, so it may name the limit otherwise.
  if (record.id === counter_id) return true;
  const isSameKey = record.domain === domain && record.rule === rule && record.key === key;
  return record.kind === "counter" && isSameKey && (record.limit === limit || record.limit === own_limit);
}

/**
 * Lists the other records that have an effect, then the customer's limits in the policy's order, and then the rest.
 * @param {ClientRecord[]} records
 * @param {Customer[]} customers
 * @param {RowContext} context
 */
export function customerRows(records, customers, context) {
  const limits = customers.flatMap(({ limits }) => limits);
  const others = records.filter((record) => !limits.some((limit) => isCounterOf(record, limit)));
  const limitRows = customers.flatMap((customer) =>
    customer.limits.map((limit) => limitRow(limit, records.find((record) => isCounterOf(record, limit)), customer, context)),
  );
  const toRow = (/** @type {ClientRecord} */ record) => recordRow(record, context);
  return [...others.filter(({ effect }) => effect).map(toRow), ...limitRows, ...others.filter(({ effect }) => !effect).map(toRow)];
}

/**
 * @param {ClientRecord} record
 * @param {RowContext} context
 * @returns {Row}
 */
function recordRow(record, { age, list }) {
  const { id, kind, domain, rule, limit, label, shared, used, capacity } = record;
  return {
    id: id ?? JSON.stringify([domain, rule, limit]),
    cells: [
      word(KINDS[kind].noun),
      [ruleName(record), limit && hint(limit)],
      [clientLabel(label), shared && label && hint("Other clients share this")],
      used === null ? null : [figure(`${formatNumber(used)} of ${formatAmount(capacity)}`), leaseOf(record)],
      effectOf(record),
      endOf(record, age),
      id !== null ? liftButton({ ...record, id }, list) : kind === "block" && element("small", {}, "Set in the policy"),
    ],
  };
}

/**
 * @param {CustomerLimit} limit
 * @param {ClientRecord | undefined} record The search finds none for an empty counter that refuses nothing.
 * @param {Customer} customer
 * @param {RowContext} context
 * @returns {Row}
 */
function limitRow(limit, record, customer, { age, list }) {
  const { domain, rule, key, label, own_limit, is_balance, windows, ends_in } = limit;
  const onChange = () => list.refresh();
  // An empty counter's button is only disabled. If it came and went, it could take the place of the one beside it.
  const clear = windows === null && liftButton({ ...limit, kind: "counter", id: record?.id ?? null, shared: record?.shared }, list);
  const end = ends_in === null ? record && !is_balance && endOf(record, age) : figure(formatEnd(ends_in, age));
  return {
    id: JSON.stringify([domain, rule, limit.limit, key]),
    cells: [
      word(is_balance ? "balance" : "counter"),
      [ruleName(limit), hint(own_limit, is_balance && " at the start"), ...overrideOf(limit, age, onChange)],
      [clientLabel(label), Boolean(record?.shared) && hint("Other clients share this")],
      is_balance ? balanceOf(limit) : useOf(limit, record),
      record ? effectOf(record) : null,
      end ?? null,
      is_balance ? topUpButton(limit, !customer.stored, onChange) : [clear, overrideButton(limit, !customer.stored, onChange)],
    ],
  };
}

/**
 * @param {CustomerLimit} limit
 * @param {ClientRecord | undefined} record
 */
function useOf({ used: stored, capacity }, record) {
  const used = record?.leased ? (record.used ?? stored) : stored;
  const meter = capacity !== null && shareMeter(capacity ? used / capacity : 1, "Share used");
  return [figure(`${formatNumber(used)} of ${formatAmount(capacity)}`), meter, record ? leaseOf(record) : null];
}

/** @param {CustomerLimit} balance */
function balanceOf({ used, remaining }) {
  const left = figure(remaining === null ? "unlimited" : `${formatNumber(remaining)} left`, remaining !== null && remaining <= 0 ? "bad" : "");
  return [element("b", {}, left), used > 0 && hint(`${formatNumber(used)} spent since the latest top-up`)];
}

/**
 * @param {CustomerLimit} limit
 * @param {number} age
 * @param {() => void} onChange
 */
function overrideOf(limit, age, onChange) {
  if (limit.override === null) return [];
  const { to, ends_in, reason } = limit.override;
  const end = ends_in === null ? "until cleared" : `ends ${formatEnd(ends_in, age)}`;
  const text = `Override: ${formatAmount(to)} in place of ${formatAmount(limit.policy_amount)}, ${end}`;
  return [element("div", { className: "caution" }, text), reason && hint(word(reason)), clearOverrideButton(limit, onChange)];
}

/** @param {ClientRecord} record */
function leaseOf({ leased }) {
  return leased !== null && hint(leased ? `${formatNumber(leased)} more leased, not spent` : "This may include leased quota");
}

/** @param {ClientRecord} record */
const effectOf = ({ effect }) => effect && figure(effect, HARMLESS_EFFECTS.includes(effect) ? "caution" : "bad");

/** @type {(record: ClientRecord, age: number) => Node | string} */
const endOf = ({ in_flight, ends_in }, age) => (in_flight ? "when a request ends" : figure(formatEnd(ends_in, age)));
