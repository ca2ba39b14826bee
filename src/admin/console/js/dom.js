// Builds and updates elements. Text from the server may be a client's own, so it enters the page only as text nodes.

/** @typedef {Node | string | null | false} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<NoInfer<HTMLElementTagNameMap[Tag]>>} properties
 * @param {Child[]} children `null` and `false` are left out.
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null && child !== false));
  return node;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 */
export function svgElement(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.textContent = text;
  return node;
}

/**
 * Returns an element that index.html is known to have.
 * @template {Element} Kind
 * @param {string} selector
 * @param {new () => Kind} kind
 * @param {ParentNode} parent
 */
export function find(selector, kind, parent = document) {
  const found = parent.querySelector(selector);
  if (!(found instanceof kind)) throw new TypeError(`the page has no ${kind.name} at ${selector}`);
  return found;
}

/**
 * Replaces an element's children only if they differ, so that a refresh keeps the selected text.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function setChildren(parent, ...children) {
  const [wanted, shown] = [[...element("div", {}, ...children).childNodes], parent.childNodes];
  if (wanted.length !== shown.length || wanted.some((node, index) => !node.isEqualNode(shown[index]))) {
    parent.replaceChildren(...wanted);
  }
}

/**
 * @param {string} text
 * @param {() => void} action
 * @param {string} [target] A screen reader adds this to the text.
 */
export function button(text, action, target) {
  const node = element("button", { type: "button", ariaLabel: target ? `${text} ${target}` : null }, text);
  onClick(node, action);
  return node;
}

/**
 * The button ignores the second click of a double click, which may be meant for something that has moved. It is
 * disabled through `ariaDisabled`, which lets it keep the keyboard's focus.
 * @param {HTMLButtonElement} node
 * @param {() => void} action
 */
export function onClick(node, action) {
  node.onclick = ({ detail }) => {
    if (detail <= 1 && node.ariaDisabled !== "true") action();
  };
}

/**
 * @param {HTMLFormElement} form
 * @param {() => void} action
 */
export function onSubmit(form, action) {
  form.onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}
