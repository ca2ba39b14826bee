// Keeps the latest answer of a route together with its age, so that no view can show a figure without knowing how old
// it is.

const TICK_MS = 250;
/** An answer counts as stale once the next one is this late. */
const STALE_AFTER_MS = 4000;

/** @template Value */
export class Poller {
  /** @type {?Value} */
  value = null;
  /** @type {unknown} This holds the failure of the latest load. `value` then stays as it was. */
  error = null;
  #receivedAt = 0;
  #dueAt = 0;
  /** @type {?Promise<Value>} */
  #runningLoad = null;
  /** @type {(() => void)[]} */
  #listeners = [];
  #load;
  #pauseMs;

  /**
   * @param {object} options
   * @param {() => Promise<Value>} options.load
   * @param {(loadMs: number) => number} options.pauseMs Gives the pause after a load that took `loadMs`.
   * @param {Element} options.whileShown Nothing is loaded while this element or the browser's tab is hidden.
   */
  constructor({ load, pauseMs, whileShown }) {
    this.#load = load;
    this.#pauseMs = pauseMs;
    setInterval(() => {
      if (document.hidden || whileShown.closest("[hidden]")) return;
      if (!this.#runningLoad && Date.now() >= this.#dueAt) this.refresh();
      this.notify();
    }, TICK_MS);
  }

  /** The value is this many seconds old. */
  get age() {
    return (Date.now() - this.#receivedAt) / 1000;
  }

  get isStale() {
    return this.value !== null && (this.error !== null || Date.now() > this.#dueAt + STALE_AFTER_MS);
  }

  /**
   * Calls `listener` after each load, and as the value ages.
   * @param {() => void} listener
   */
  subscribe(listener) {
    this.#listeners.push(listener);
  }

  notify() {
    this.#listeners.forEach((listener) => listener());
  }

  /** Loads at once. The answer of a load that is already running is dropped, because it may predate a change. */
  async refresh() {
    const [startedAt, load] = [Date.now(), this.#load()];
    this.#runningLoad = load;
    const [result] = await Promise.allSettled([load]);
    if (this.#runningLoad !== load) return;
    this.#runningLoad = null;
    if (result.status === "fulfilled") {
      [this.value, this.error, this.#receivedAt] = [result.value, null, Date.now()];
    } else {
      this.error = result.reason;
    }
    this.#dueAt = Date.now() + this.#pauseMs(this.error ? 0 : Date.now() - startedAt);
    this.notify();
  }

  /** Forgets the value and loads again, for a question that has changed. */
  restart() {
    [this.value, this.error] = [null, null];
    this.notify();
    this.refresh();
  }
}

/**
 * Returns the pause for a route that scans the store. It keeps the store at that work for a twentieth of the time.
 * @param {number} loadMs
 */
export const pauseAfterScan = (loadMs) => Math.max(2000, 19 * loadMs);
