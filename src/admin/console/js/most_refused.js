// Lists the clients that the fleet refuses most. The server puts those that are being refused now first.

import { lookUpButton } from "./customer.js";
import { find } from "./dom.js";
import { clientLabel, figure, formatAge, formatNumber, ruleName } from "./format.js";
import { showInPanel } from "./panel.js";
import { Table } from "./table.js";

const MAX_ROWS = 10;

/** @param {import("./poller.js").Poller<import("./api_types").Fleet>} fleet */
export function showMostRefused(fleet) {
  const section = find("#most-refused", HTMLElement);
  const headings = ["Client", "Rule", "Last 10 s", "Last 5 min", "Latest", ""];
  const table = new Table(find("[data-content]", HTMLElement, section), headings);
  showInPanel(section, fleet, ({ most_refused }, age) => {
    const rows = most_refused.slice(0, MAX_ROWS).map((client) => ({
      id: JSON.stringify([client.domain, client.rule, client.key]),
      cells: [
        clientLabel(client.label),
        ruleName(client),
        figure(formatNumber(client.last_10s), client.last_10s ? "bad" : ""),
        figure(formatNumber(client.last_5m)),
        figure(formatAge(client.age + age)),
        lookUpButton(client),
      ],
    }));
    table.show(rows, "No running instance has refused anybody in the last five minutes.");
  });
}
