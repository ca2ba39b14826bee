// Frees one ban, block, code lock or counter.

import { ApiError, SLOW_CALL_TIMEOUT_MS, callApi } from "./api.js";
import { confirmAction, describeFailure } from "./confirm.js";
import { formatRule } from "./format.js";
import { showNotice } from "./notice.js";
import { changeButton } from "./permissions.js";

/** @typedef {import("./api_types").ClientRecord["kind"]} Kind */
/** @typedef {{ id: ?string, kind: Kind, domain: string, rule: ?string, label: string, shared?: boolean }} Liftable */
/** @typedef {{ refresh: () => Promise<void>, notify: () => void }} RecordList */

/** @type {Record<Kind, { noun: string, verb: string, done: string }>} */
export const KINDS = {
  ban: { noun: "ban", verb: "Lift", done: "Lifted" },
  shadow: { noun: "shadow ban", verb: "Lift", done: "Lifted" },
  block: { noun: "block", verb: "Lift", done: "Lifted" },
  lock: { noun: "code lock", verb: "Unlock", done: "Lifted" },
  counter: { noun: "counter", verb: "Clear", done: "Cleared" },
};

/** @type {Set<?string>} Holds the ids whose buttons are disabled until the list has been read again. */
const runningLifts = new Set();

/**
 * @param {Liftable} record Without an id there is nothing to free, and the button is disabled.
 * @param {RecordList} list This poller lists the record.
 */
export function liftButton(record, list) {
  const { noun, verb } = KINDS[record.kind];
  const subject = `the ${noun} on ${record.label || "everybody"} (${formatRule(record)})`;
  const action = (/** @type {?string} */ reason) => lift(record, subject, list, reason);
  const liftAtOnce = () => action(null).then(showNotice, (error) => showNotice(describeFailure(error), { failed: true }));
  const askFirst = () =>
    confirmAction({ title: `${verb} ${subject}?`, text: "Other clients share it, and are freed too.", verb, action });
  const node = changeButton(verb, record.shared ? askFirst : liftAtOnce, subject);
  if (record.id === null || runningLifts.has(record.id)) node.ariaDisabled = "true";
  return node;
}

/**
 * @param {Liftable} record
 * @param {string} subject
 * @param {RecordList} list
 * @param {?string} reason
 */
async function lift({ id, kind }, subject, list, reason) {
  runningLifts.add(id);
  list.notify();
  try {
    await callApi("lift", { body: { id, reason }, timeoutMs: SLOW_CALL_TIMEOUT_MS });
    return `${KINDS[kind].done} ${subject}.`;
  } catch (error) {
    if (error instanceof ApiError && error.status === 404) return `Nothing to do: ${subject} is already gone.`;
    throw error;
  } finally {
    list.refresh().then(() => runningLifts.delete(id));
  }
}
