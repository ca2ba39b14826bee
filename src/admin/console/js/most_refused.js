// Lists the clients that the fleet refuses most, and apart from them those that shadow limits would refuse. The server
// puts those that are being refused now first.

import { lookUpButton } from "./customer.js";
import { find, setChildren } from "./dom.js";
import { clientLabel, figure, formatAge, formatNumber, ruleName } from "./format.js";
import { Pager } from "./pager.js";
import { showInPanel } from "./panel.js";
import { Table } from "./table.js";

const MAX_ROWS = 10;

/** @param {import("./poller.js").Poller<import("./api_types").Fleet>} fleet */
export function showMostRefused(fleet) {
  const [realPart, shadowPart] = [find("#refused", HTMLElement), find("#would-refuse", HTMLElement)];
  const headings = ["Last 10 s", "Last 5 min", "Latest", ""];
  const realTable = new Table(realPart, ["Client", "Rule", ...headings]);
  const pager = new Pager(shadowPart, () => {
    shadowTable.clear();
    fleet.notify();
  }, MAX_ROWS);
  const shadowTable = new Table(shadowPart, ["Client", "Would be refused by", ...headings]);
  showInPanel(find("#most-refused", HTMLElement), fleet, ({ most_refused }, age) => {
    const [real, inShadow] = [false, true].map((shadow) => most_refused.filter((client) => client.shadow === shadow));
    const toRow = (/** @type {import("./api_types").RefusedClient} */ client) => rowOf(client, age);
    realPart.style.height = shadowTable.isInUse ? `${realPart.getBoundingClientRect().height}px` : "";
    realTable.show(real.slice(0, MAX_ROWS).map(toRow), "No running instance has refused anybody in the last five minutes.");
    pager.show(inShadow.length);
    shadowTable.show(inShadow.slice(pager.offset, pager.offset + MAX_ROWS).map(toRow), "");
    setChildren(find("#would-refuse-count", HTMLElement), `${formatNumber(inShadow.length)} listed; shadow limits refuse nobody`);
    shadowPart.hidden = inShadow.length === 0 && !shadowTable.isInUse;
  });
}

/**
 * @param {import("./api_types").RefusedClient} client
 * @param {number} age
 */
function rowOf(client, age) {
  const tone = client.shadow ? "caution" : "bad";
  return {
    id: JSON.stringify([client.domain, client.rule, client.key]),
    cells: [
      clientLabel(client.label),
      ruleName(client),
      figure(formatNumber(client.last_10s), client.last_10s ? tone : ""),
      figure(formatNumber(client.last_5m)),
      figure(formatAge(client.age + age)),
      client.tree ? null : lookUpButton(client),
    ],
  };
}
