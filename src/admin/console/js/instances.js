// Lists the instances that share the store, with each one's version, policy and health.

import { element, find, setChildren } from "./dom.js";
import { figure, formatAge, formatCount, formatDuration, word } from "./format.js";
import { showInPanel } from "./panel.js";
import { Table } from "./table.js";

/** @typedef {import("./api_types").Instance} Instance */

/** @param {import("./poller.js").Poller<import("./api_types").Fleet>} fleet */
export function showInstances(fleet) {
  const section = find("#instances", HTMLElement);
  const content = find("[data-content]", HTMLElement, section);
  const table = new Table(content, ["Instance", "Health", "Version", "Policy", "Up for", "Reported"]);
  const note = content.appendChild(element("p", { className: "caution" }));
  showInPanel(section, fleet, ({ instances, unreported_instances: unreported }, age) => {
    const ownDigest = instances.find(({ is_self }) => is_self)?.policy_digest;
    const rows = instances.map((instance) => ({
      id: instance.id,
      cells: [
        [word(instance.name), instance.is_self && element("small", {}, " serves this page")],
        fleet.isStale ? "Unknown" : healthOf(instance),
        word(instance.version),
        [
          element("code", { className: "figure" }, instance.policy_digest),
          instance.policy_digest !== ownDigest && element("span", { className: "caution" }, " differs"),
        ],
        figure(formatDuration(instance.uptime)),
        figure(formatAge(instance.age + age)),
      ],
    }));
    table.show(rows, "");
    setChildren(note, unreported > 0 && `Not listed: ${formatCount(unreported, "instance")} with no report, as from version 0.1.0.`);
  });
}

/** @param {Instance} instance */
function healthOf({ state, store_up, reload_failed, figures }) {
  if (state === "silent") return element("span", { className: "bad" }, "Silent: stopped, frozen or cut off");
  const problems = [
    !store_up && "Redis fails",
    reload_failed && "Reload failed",
    figures === "other_secret" && "Has another secret",
    state === "stopping" && "Stopping",
  ].filter(Boolean);
  return element("span", { className: problems.length ? "bad" : "good" }, problems.join(", ") || "Healthy");
}
