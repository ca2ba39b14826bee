// Keeps the names of the loaded domains, for the forms that need one.

import { callApi } from "./api.js";
import { element, find, setChildren } from "./dom.js";
import { Poller } from "./poller.js";

/** @type {Poller<import("./api_types").PolicyPage>} */
const policy = new Poller({ load: () => callApi("policy"), pauseMs: () => 5000, whileShown: find("#app", HTMLElement) });

export const domainOptions = () => (policy.value?.domains ?? []).map(({ name }) => element("option", { value: name }, name));

/** @param {HTMLSelectElement} select */
export function keepDomainsIn(select) {
  policy.subscribe(() => {
    const chosen = select.value;
    setChildren(select, ...domainOptions());
    if (chosen && select.value !== chosen) select.value = chosen;
  });
}
