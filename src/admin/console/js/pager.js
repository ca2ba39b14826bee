// Lets the user step through a long list one page at a time.

import { element, setChildren } from "./dom.js";
import { formatNumber } from "./format.js";

/** `GET /v1/policy` has pages of the same size. */
export const PAGE_SIZE = 50;

export class Pager {
  /** The page starts at this row. */
  offset = 0;
  #position = element("span", { className: "figure" });
  #previous = element("button", { type: "button" }, "Previous");
  #next = element("button", { type: "button" }, "Next");
  #bar = element("div", { className: "pager" }, this.#previous, this.#position, this.#next);
  #onChange;
  #pageSize;

  /**
   * @param {Element} parent
   * @param {() => void} onChange
   */
  constructor(parent, onChange, pageSize = PAGE_SIZE) {
    this.#pageSize = pageSize;
    this.#onChange = onChange;
    this.#previous.onclick = () => this.#previous.ariaDisabled === "true" || this.goTo(this.offset - this.#pageSize);
    this.#next.onclick = () => this.#next.ariaDisabled === "true" || this.goTo(this.offset + this.#pageSize);
    parent.append(this.#bar);
  }

  /** @param {number} offset */
  goTo(offset) {
    this.offset = Math.max(0, offset);
    this.#onChange();
  }

  /**
   * Steps back to the last page if the list has become shorter than the offset.
   * @param {number} total
   */
  show(total) {
    this.offset = Math.min(this.offset, Math.floor(Math.max(0, total - 1) / this.#pageSize) * this.#pageSize);
    const end = Math.min(total, this.offset + this.#pageSize);
    // The bar keeps its space, so that the rows below do not move when a list shrinks to one page.
    this.#bar.style.visibility = total <= this.#pageSize ? "hidden" : "";
    this.#previous.ariaDisabled = String(this.offset === 0);
    this.#next.ariaDisabled = String(end === total);
    setChildren(this.#position, `${formatNumber(this.offset + 1)}–${formatNumber(end)} of ${formatNumber(total)}`);
  }
}
