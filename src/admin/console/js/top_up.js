// Tops up a balance or takes from it, after a confirmation.
//
// A balance takes each id once. So a credit keeps its id until its outcome is known, even if the page is reloaded.

import { ApiError, SLOW_CALL_TIMEOUT_MS, callApi } from "./api.js";
import { confirmAction, isUncertain } from "./confirm.js";
import { element } from "./dom.js";
import { formatAmount, formatNumber, formatRule } from "./format.js";
import { changeButton } from "./permissions.js";

/** @typedef {import("./api_types").CustomerLimit} CustomerLimit */
/** @typedef {{ add: string, id: string, reason: ?string }} Credit */

/** The route answers with this status if the id has already added another amount. */
const ID_REUSED_STATUS = 409;

/**
 * @param {CustomerLimit} balance
 * @param {boolean} isNewCustomer
 * @param {() => void} onChange
 */
export function topUpButton(balance, isNewCustomer, onChange) {
  const name = `${formatRule(balance)} for ${balance.label}`;
  const ask = () => {
    const earlier = unconfirmedCredit(balance);
    const amount = element("input", { name: "add", required: true, autocomplete: "off", value: earlier?.add ?? "" });
    const id = element("input", { name: "credit-id", required: true, autocomplete: "off", spellcheck: false, value: earlier?.id ?? randomId() });
    const usual = isNewCustomer
      ? "Nothing is stored about this customer yet, so check the spelling."
      : "An id is credited once, however often it is sent.";
    confirmAction({
      title: `Top up ${name}?`,
      text: earlier ? "This top-up was sent, but not confirmed. Send it again: with the same id it is credited only once." : usual,
      fields: { "Amount; a negative one takes back": amount, "Id, such as the order's number": id },
      reason: earlier?.reason,
      verb: "Top up",
      action: async (reason) => {
        const result = await sendCredit(balance, { add: amount.value.trim(), id: id.value.trim(), reason }).finally(onChange);
        const done = result.add < 0 ? `Took ${formatNumber(-result.add)} from` : `Added ${formatNumber(result.add)} to`;
        const outcome = result.applied ? `${done} ${name}.` : `The id ${result.id} was already credited, so nothing more was changed.`;
        return `${outcome} The balance is ${formatAmount(result.balance)}.`;
      },
    });
  };
  // A button whose label is unchanged keeps its old action, so the label has what the dialog depends on.
  return changeButton("Top up…", ask, `${name}${isNewCustomer ? ", a new customer" : ""}`);
}

/**
 * @param {CustomerLimit} balance
 * @param {Credit} credit
 * @returns {Promise<import("./api_types").CreditResult>}
 */
async function sendCredit(balance, credit) {
  const [{ domain, rule, attributes }, earlier] = [balance, unconfirmedCredit(balance)];
  setUnconfirmedCredit(balance, credit);
  try {
    const result = await callApi("credit", { body: { domain, rule, attributes, ...credit }, timeoutMs: SLOW_CALL_TIMEOUT_MS });
    setUnconfirmedCredit(balance, null);
    return result;
  } catch (error) {
    // A refusal says nothing about an earlier attempt, unless it says that the id is used.
    const isIdUsed = error instanceof ApiError && error.status === ID_REUSED_STATUS;
    if (!isUncertain(error)) setUnconfirmedCredit(balance, isIdUsed ? null : earlier);
    throw error;
  }
}

/**
 * The key has a private value only as its digest.
 * @param {CustomerLimit} balance
 */
const storageKeyOf = ({ domain, rule, key }) => JSON.stringify(["credit", domain, rule, key]);

/** @type {(balance: CustomerLimit) => ?Credit} */
const unconfirmedCredit = (balance) => JSON.parse(sessionStorage.getItem(storageKeyOf(balance)) ?? "null");

/** @type {(balance: CustomerLimit, credit: ?Credit) => void} */
const setUnconfirmedCredit = (balance, credit) => sessionStorage.setItem(storageKeyOf(balance), JSON.stringify(credit));

/** `crypto.randomUUID` is missing on a page that is served over plain HTTP. */
const randomId = () => `console-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
