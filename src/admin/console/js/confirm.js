// Asks before an action that affects other people's traffic, and then runs it.

import { ApiError, messageOf } from "./api.js";
import { element, find, onSubmit } from "./dom.js";
import { showNotice } from "./notice.js";

const dialog = find("#confirm", HTMLDialogElement);
const submitButton = find("#confirm-submit", HTMLButtonElement);
const cancelButton = find("#confirm-cancel", HTMLButtonElement);
const reasonInput = find("#confirm-reason", HTMLInputElement);
const errorLine = find("#confirm-error", HTMLElement);

cancelButton.onclick = () => dialog.close();
// The dialog may open under the second click of a double click.
dialog.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());

/**
 * If the action fails, the dialog stays open with the error and with what the user typed.
 * @param {object} request
 * @param {string} request.title
 * @param {string} request.text
 * @param {Record<string, HTMLElement>} [request.fields] Maps each label to its input.
 * @param {?string} [request.reason] The field for the reason starts with this.
 * @param {string} request.verb
 * @param {(reason: ?string) => Promise<string>} request.action Returns the notice to show.
 */
export function confirmAction({ title, text, fields = {}, reason, verb, action }) {
  find("#confirm-title", HTMLElement).textContent = title;
  find("#confirm-text", HTMLElement).textContent = text;
  const labels = Object.entries(fields).map(([label, input]) => element("label", {}, label, input));
  find("#confirm-fields", HTMLElement).replaceChildren(...labels);
  reasonInput.value = reason ?? "";
  submitButton.textContent = verb;
  errorLine.replaceChildren();
  onSubmit(find("form", HTMLFormElement, dialog), () => submitButton.ariaDisabled === "true" || run(action));
  dialog.showModal();
  // With nothing to fill in, a second press of Enter must not confirm.
  if (labels.length === 0) cancelButton.focus();
}

/** @param {(reason: ?string) => Promise<string>} action */
async function run(action) {
  submitButton.ariaDisabled = "true";
  try {
    showNotice(await action(reasonInput.value.trim() || null));
    dialog.close();
  } catch (error) {
    errorLine.textContent = describeFailure(error);
    if (!dialog.open) showNotice(describeFailure(error), { failed: true });
  }
  submitButton.ariaDisabled = "false";
}

/**
 * A change that got no answer, or whose store gave none, may have been made all the same.
 * @param {unknown} error
 */
export const isUncertain = (error) => error instanceof ApiError && (error.status === null || error.status >= 500);

/** @param {unknown} error */
export const describeFailure = (error) => `${messageOf(error)}${isUncertain(error) ? " The change may or may not have been made." : ""}`;
