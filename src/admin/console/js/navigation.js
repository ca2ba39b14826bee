// Shows the view that the address names. A search never enters the address, because it may be private.

const DEFAULT_VIEW = "now";
const views = [...document.querySelectorAll("[data-view]")].filter((view) => view instanceof HTMLElement);

export function startNavigation() {
  addEventListener("hashchange", showViewInAddress);
  showViewInAddress();
}

/** @param {string} name */
export function goToView(name) {
  location.hash = name;
  showViewInAddress();
}

function showViewInAddress() {
  const name = views.find((view) => `#${view.dataset.view}` === location.hash)?.dataset.view ?? DEFAULT_VIEW;
  for (const view of views) view.hidden = view.dataset.view !== name;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.matches(`[href="#${name}"]`) ? "page" : null;
}
