// Asks for the admin token whenever the instance wants one. A token is kept only once the instance has accepted it.

import { ApiError, apiEvents, callApi, messageOf, storeToken } from "./api.js";
import { find, onSubmit } from "./dom.js";

const [form, app] = [find("#sign-in", HTMLFormElement), find("#app", HTMLElement)];
const [tokenInput, errorLine] = [find("#token", HTMLInputElement), find("#sign-in-error", HTMLElement)];

export function startSignIn() {
  apiEvents.addEventListener("unauthorized", askForToken);
  find("#read-only button", HTMLButtonElement).onclick = askForToken;
  onSubmit(form, signIn);
}

function askForToken() {
  if (!form.hidden) return;
  [form.hidden, app.hidden] = [false, true];
  find("#confirm", HTMLDialogElement).close();
  tokenInput.focus();
}

async function signIn() {
  const token = tokenInput.value.trim();
  errorLine.replaceChildren();
  try {
    await callApi("status", { token });
    storeToken(token);
    location.reload();
  } catch (error) {
    errorLine.textContent = error instanceof ApiError && error.status === 401 ? describeWrongToken(token) : messageOf(error);
    tokenInput.select();
  }
}

/**
 * Editors and chat programs change dashes and quotes, and the field hides what was pasted.
 * @param {string} token
 */
function describeWrongToken(token) {
  const [unusual] = token.match(/[^ -~]/u) ?? [];
  return `Wrong token.${unusual ? ` It has the character “${unusual}”, which may have been changed in copying.` : ""}`;
}
