// Tells the user what an action did.

import { find } from "./dom.js";

const SHOWN_MS = 12000;
const notice = find("#notice", HTMLElement);
let hideTimer = 0;

/** @param {string} text */
export function showNotice(text, { failed = false } = {}) {
  notice.classList.toggle("failed", failed);
  notice.textContent = text;
  clearTimeout(hideTimer);
  hideTimer = setTimeout(() => notice.replaceChildren(), SHOWN_MS);
}
