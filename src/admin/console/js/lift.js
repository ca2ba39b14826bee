// Frees one ban, block, code lock or counter.

import { ApiError, SLOW_CALL_TIMEOUT_MS, callApi } from "./api.js";
import { confirmAction, describeFailure } from "./confirm.js";
import { button } from "./dom.js";
import { formatRule } from "./format.js";
import { showNotice } from "./notice.js";

/** @typedef {import("./api_types").ClientRecord["kind"]} Kind */
/** @typedef {{ id: string, kind: Kind, domain: string, rule: ?string, label: string, shared?: boolean }} Liftable */

/** @type {Record<Kind, { noun: string, verb: string, done: string }>} */
export const KINDS = {
  ban: { noun: "ban", verb: "Lift", done: "Lifted" },
  shadow: { noun: "shadow ban", verb: "Lift", done: "Lifted" },
  block: { noun: "block", verb: "Lift", done: "Lifted" },
  lock: { noun: "code lock", verb: "Unlock", done: "Lifted" },
  counter: { noun: "counter", verb: "Clear", done: "Cleared" },
};

/** @type {Set<string>} Holds the ids whose buttons are disabled until the list has been read again. */
const runningLifts = new Set();

/**
 * @param {Liftable} record
 * @param {{ refresh: () => Promise<void>, notify: () => void }} list This poller lists the record.
 */
export function liftButton(record, list) {
  const { noun, verb } = KINDS[record.kind];
  const subject = `the ${noun} on ${record.label || "everybody"} (${formatRule(record)})`;
  const action = () => lift(record, subject, list);
  const liftAtOnce = () => action().then(showNotice, (error) => showNotice(describeFailure(error), { failed: true }));
  const askFirst = () =>
    confirmAction({ title: `${verb} ${subject}?`, text: "Other clients share it, and are freed too.", verb, action });
  const node = button(verb, record.shared ? askFirst : liftAtOnce, subject);
  node.ariaDisabled = String(runningLifts.has(record.id));
  return node;
}

/**
 * @param {Liftable} record
 * @param {string} subject
 * @param {Parameters<typeof liftButton>[1]} list
 */
async function lift({ id, kind }, subject, list) {
  runningLifts.add(id);
  list.notify();
  try {
    await callApi("lift", { body: { id }, timeoutMs: SLOW_CALL_TIMEOUT_MS });
    return `${KINDS[kind].done} ${subject}.`;
  } catch (error) {
    if (error instanceof ApiError && error.status === 404) return `Nothing to do: ${subject} is already gone.`;
    throw error;
  } finally {
    list.refresh().then(() => runningLifts.delete(id));
  }
}
