// Shows a poller's value in a section of the page, with its age and any error.

import { ApiError, messageOf } from "./api.js";
import { element, find, setChildren } from "./dom.js";
import { formatAge } from "./format.js";

/**
 * A stale value stays visible, but is greyed. Until there is a value, the section's content is hidden.
 * @template Value
 * @param {HTMLElement} section
 * @param {import("./poller.js").Poller<Value>} poller
 * @param {(value: Value, age: number) => void} show
 */
export function showInPanel(section, poller, show) {
  const [content, ageLabel] = [find("[data-content]", HTMLElement, section), find("[data-age]", HTMLElement, section)];
  const errorLine = element("p", { className: "bad", hidden: true });
  content.before(errorLine);
  poller.subscribe(() => {
    const { value, error, age, isStale } = poller;
    section.classList.toggle("stale", isStale);
    // The page's own warning already says that the instance does not answer.
    const isRepeated = value !== null && error instanceof ApiError && error.status === null;
    [content.hidden, errorLine.hidden] = [value === null, error === null || isRepeated];
    setChildren(errorLine, error !== null && messageOf(error));
    setChildren(ageLabel, value === null ? !error && "Loading…" : `${isStale ? "Out of date: read" : "Read"} ${formatAge(age)}`);
    if (value !== null && !section.closest("[hidden]")) show(value, age);
  });
}
