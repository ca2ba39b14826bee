// Shows rows that refresh while the user reads them and acts on them.

import { element, setChildren } from "./dom.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {{ id: string, cells: (Child | Child[])[] }} Row */

/**
 * While the pointer or the keyboard is on the rows, none of them moves: a row that is gone stays, struck out, and new
 * rows go to the end. So a click always reaches the row that the user aimed at.
 */
export class Table {
  /** @type {Map<string, HTMLTableRowElement>} */
  #rows = new Map();
  #body = element("tbody", {});
  #table;
  #emptyNote;
  #headings;

  /**
   * @param {Element} parent
   * @param {string[]} headings
   */
  constructor(parent, headings) {
    const head = element("tr", {}, ...headings.map((heading) => element("th", { scope: "col" }, heading)));
    this.#headings = headings;
    this.#table = element("table", {}, element("thead", {}, head), this.#body);
    this.#emptyNote = element("p", { className: "hint" });
    parent.append(this.#table, this.#emptyNote);
  }

  /** While this is true, nothing above the table may change its height either. */
  get isInUse() {
    return this.#body.matches(":hover, :has(:focus-visible)");
  }

  /**
   * @param {Row[]} rows
   * @param {string} emptyText This is shown if there are no rows.
   */
  show(rows, emptyText) {
    const [isInUse, ids] = [this.isInUse, new Set(rows.map(({ id }) => id))];
    for (const [id, node] of this.#rows) {
      node.classList.toggle("gone", !ids.has(id));
      if (ids.has(id)) continue;
      node.querySelectorAll("button").forEach((button) => (button.ariaDisabled = "true"));
      if (!isInUse) this.#remove(id);
    }
    rows.forEach((row, index) => {
      const node = this.#update(row);
      if (!isInUse && this.#body.rows[index] !== node) this.#body.insertBefore(node, this.#body.rows[index]);
    });
    this.#table.hidden = this.#rows.size === 0;
    setChildren(this.#emptyNote, this.#table.hidden && emptyText);
  }

  /** Removes all rows, for a change that the user has asked for. */
  clear() {
    [...this.#rows.keys()].forEach((id) => this.#remove(id));
  }

  /** @param {string} id */
  #remove(id) {
    this.#rows.get(id)?.remove();
    this.#rows.delete(id);
  }

  /** @param {Row} row */
  #update({ id, cells }) {
    const node = this.#rows.get(id) ?? this.#append(id);
    cells.forEach((cell, index) => {
      const content = /** @type {HTMLElement} */ (node.cells[index].firstChild);
      const focused = [...content.querySelectorAll("button")].findIndex((button) => button === document.activeElement);
      setChildren(content, ...[cell].flat());
      content.querySelectorAll("button")[focused]?.focus({ preventScroll: true });
    });
    return node;
  }

  /** @param {string} id */
  #append(id) {
    const node = this.#body.insertRow();
    for (const heading of this.#headings) {
      const cell = node.insertCell();
      cell.dataset.heading = heading;
      cell.append(element("div", {}));
    }
    this.#rows.set(id, node);
    return node;
  }
}
