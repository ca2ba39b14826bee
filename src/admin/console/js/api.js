// Calls the admin API of the instance that served the page.

/** An instance that takes longer than this to answer counts as frozen. */
const TIMEOUT_MS = 4000;
/** A call that searches the store, or waits for other instances, may take this long. */
export const SLOW_CALL_TIMEOUT_MS = 30000;

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {?number} status It is null if no answer came.
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Fires `unauthorized` when the instance refuses the stored token, or needs one. */
export const apiEvents = new EventTarget();

/** @param {string} token */
export const storeToken = (token) => sessionStorage.setItem("token", token);

/**
 * Sends a GET, or a POST if there is a body. Fails only with an `ApiError`.
 * @param {string} route
 * @param {{ body?: object, timeoutMs?: number, token?: string }} options
 * @returns {Promise<any>}
 */
export async function callApi(route, { body, timeoutMs = TIMEOUT_MS, token } = {}) {
  const sentToken = token ?? sessionStorage.getItem("token");
  const response = await fetch(`v1/${route}`, {
    headers: sentToken ? { authorization: `Bearer ${asHeaderBytes(sentToken)}` } : {},
    signal: AbortSignal.timeout(timeoutMs),
    cache: "no-store",
    ...(body && { method: "POST", body: JSON.stringify(body) }),
  }).catch(() => {
    throw new ApiError("The instance does not answer.", null);
  });
  const result = await response.json().catch(() => null);
  if (response.ok && result) return result;

  // A refusal of an earlier token may arrive after the user has signed in.
  if (response.status === 401 && sentToken === sessionStorage.getItem("token")) {
    apiEvents.dispatchEvent(new Event("unauthorized"));
  }
  // A load balancer answers in its own words when the instance behind it does not.
  if (typeof result?.message !== "string") throw new ApiError("The instance does not answer.", null);
  throw new ApiError(asSentence(result.message), response.status);
}

/**
 * Returns a text's UTF-8 bytes as characters, because `fetch` refuses a header that has any character above 255.
 * @param {string} text
 */
const asHeaderBytes = (text) => Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");

/** @param {string} message */
const asSentence = (message) => message.replace(/^./, (first) => first.toUpperCase()).replace(/[^.?]$/, "$&.");

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));
