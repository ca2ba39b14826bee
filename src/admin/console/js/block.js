// Blocks a client or a network, after a confirmation.

import { SLOW_CALL_TIMEOUT_MS, callApi } from "./api.js";
import { formatAttributes, parseAttributes } from "./attributes.js";
import { confirmAction } from "./confirm.js";
import { element } from "./dom.js";
import { domainOptions } from "./domains.js";
import { formatDuration } from "./format.js";

/**
 * @param {?{ domain: string, attributes: Record<string, string> }} client Without one, the user types it.
 * @param {() => void} onBlocked
 */
export function askToBlock(client, onBlocked) {
  const domain = element("select", { name: "domain", required: true }, ...domainOptions());
  const attributes = element("textarea", { name: "client", required: true, spellcheck: false, placeholder: "ip=203.0.113.0/24" });
  const duration = element("input", { name: "for", required: true, value: "1h" });
  if (client) [domain.value, attributes.value] = [client.domain, formatAttributes(client.attributes)];
  confirmAction({
    title: "Block this client?",
    text: "Every request that has all of these values is refused, even if the policy allows it.",
    fields: { Domain: domain, "Attributes, one to a line": attributes, "For, such as 30m, 7d or forever": duration },
    verb: "Block",
    action: async (reason) => {
      const body = { domain: domain.value, attributes: parseAttributes(attributes.value), for: duration.value.trim(), reason };
      /** @type {{ key: string, ends_in: ?number }} */
      const { key, ends_in } = await callApi("block", { body, timeoutMs: SLOW_CALL_TIMEOUT_MS });
      onBlocked();
      return `Blocked ${key} ${ends_in === null ? "until it is lifted" : `for ${formatDuration(ends_in)}`}.`;
    },
  });
}
