// Tells what happened to the one-time codes of the number that was searched for.

import { SLOW_CALL_TIMEOUT_MS, callApi } from "./api.js";
import { element, find, setChildren } from "./dom.js";
import { figure, formatNumber, formatRule, formatTime, word } from "./format.js";
import { showInPanel } from "./panel.js";
import { Poller, pauseAfterScan } from "./poller.js";
import { Table } from "./table.js";

/** @typedef {import("./api_types").Story & { domain: string }} DomainStory */

const GOOD_RESULTS = ["delivered", "verified"];
const PLAIN_RESULTS = ["queued", "joined", "sent"];
/** This much of a message's id tells the messages of one number apart. */
const SHORT_ID_LENGTH = 8;

const section = find("#messages", HTMLElement);
const table = new Table(find("#message-table", HTMLElement), ["Time", "Purpose", "Message", "Event", "Through", "Cost", "Detail"]);

/** @type {{ domain: string, attributes: Record<string, string> }[]} */
let requests = [];
/** @type {Poller<DomainStory[]>} */
const stories = new Poller({
  load: () => Promise.all(requests.map(loadStory)),
  pauseMs: pauseAfterScan,
  whileShown: section,
});

showInPanel(section, stories, (all) => {
  const rows = all.flatMap(({ domain, events }) => events.map((event, index) => eventRow(domain, event, index)));
  table.show(rows.reverse().toSorted((one, other) => other.time - one.time), "The record has nothing about this number.");
  const periods = new Set(all.map(({ since, timezone }) => `Since ${since.slice(0, 10)}, newest first, in ${timezone} time.`));
  const isCut = all.some(({ complete }) => !complete);
  setChildren(
    find("#message-note", HTMLElement),
    [...periods].join(" "),
    isCut && " Some earlier events are left out.",
    all.some(({ other_secret }) => other_secret) && " Part of the record was written under another secret, and was not searched.",
  );
});

/** @param {import("./api_types").Client[]} clients */
export function showMessagesOf(clients) {
  const wanted = clients.flatMap(({ domain, messages }) => (messages ? [{ domain, attributes: messages }] : []));
  if (JSON.stringify(wanted) === JSON.stringify(requests)) return;
  [requests, section.hidden] = [wanted, wanted.length === 0];
  table.clear();
  stories.restart();
}

export const hideMessages = () => showMessagesOf([]);

/**
 * @param {{ domain: string }} body
 * @returns {Promise<DomainStory>}
 */
async function loadStory(body) {
  return { ...(await callApi("messages", { body, timeoutMs: SLOW_CALL_TIMEOUT_MS })), domain: body.domain };
}

/**
 * @param {string} domain
 * @param {import("./api_types").StoryEvent} event
 * @param {number} index
 */
function eventRow(domain, { at, kind, result, purpose, channel, message_id, provider, provider_message_id, detail, cost }, index) {
  const tone = GOOD_RESULTS.includes(result) ? "good" : PLAIN_RESULTS.includes(result) ? "" : "bad";
  return {
    id: JSON.stringify([domain, at, index]),
    time: Date.parse(at),
    cells: [
      figure(formatTime(at)),
      word(formatRule({ domain, rule: purpose })),
      message_id && element("code", { className: "figure", title: message_id }, message_id.slice(0, SHORT_ID_LENGTH)),
      [word(`${kind.replaceAll("_", " ")}:`), " ", figure(result.replaceAll("_", " "), tone)],
      provider && word(channel ? `${provider} (${channel})` : provider),
      cost > 0 && figure(formatNumber(cost)),
      [detail && word(detail), provider_message_id && element("div", { className: "hint" }, word(`Provider's id ${provider_message_id}`))],
    ],
  };
}
