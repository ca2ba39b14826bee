// Disables the buttons that change anything while the token only reads, and says why.

import { callApi } from "./api.js";
import { button, find } from "./dom.js";
import { Poller } from "./poller.js";

/** @type {Poller<import("./api_types").Status>} */
const status = new Poller({ load: () => callApi("status"), pauseMs: () => 10000, whileShown: find("#app", HTMLElement) });

/** Until the instance has answered, the buttons work. It refuses a change by such a token in any case. */
const isReadOnly = () => status.value?.may_change === false;

export function showPermissions() {
  status.subscribe(() => {
    find("#read-only", HTMLElement).hidden = !isReadOnly();
    disableIfReadOnly(find("#new-block", HTMLButtonElement));
  });
  status.refresh();
}

/** @type {typeof button} */
export const changeButton = (text, action, target) => disableIfReadOnly(button(text, action, target));

/** @param {HTMLButtonElement} node */
function disableIfReadOnly(node) {
  if (isReadOnly()) [node.ariaDisabled, node.title] = ["true", "This token only reads."];
  return node;
}
