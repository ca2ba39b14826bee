// Describes the admin API's JSON as the console reads it. docs/openapi.yaml is the reference.
// Times are whole seconds. A `label` is for people, and has private values masked. A `key` next to it is for a search.

export type StoreKind = "memory" | "redis";

/** The answer of `GET /v1/status`. */
export interface Status {
  /** This is false for the token that only reads. */
  may_change: boolean;
}

/** The answer of `GET /v1/fleet`. */
export interface Fleet {
  store: StoreKind;
  /** While this is set, the store cannot be read, and everything else is this instance's alone. */
  store_error: string | null;
  instances: Instance[];
  /** This many more instances use the store but send no report, as version 0.1.0 does. */
  unreported_instances: number;
  rates: Rates;
  /** The real refusals come before those in shadow mode. Among each, clients that are being refused now come first. */
  most_refused: RefusedClient[];
}

export interface Instance {
  id: string;
  /** The host's name and the admin port. */
  name: string;
  is_self: boolean;
  version: string;
  /** A short digest of all loaded policies together. */
  policy_digest: string;
  /** A `silent` instance has stopped reporting without saying goodbye. */
  state: "ready" | "stopping" | "silent";
  /** The last report is this old. */
  age: number;
  uptime: number;
  store_up: boolean;
  reload_failed: boolean;
  /** Says whether the rates, refusals and spenders include this instance, or else why not. */
  figures: "included" | "awaited" | "other_secret";
}

export interface Rates {
  /** The last counted second ended this long ago. */
  age: number;
  /** Each series has this many counts. They are the seconds, at most 120, for which any instance has counts. */
  seconds: number;
  /** A series with no count above zero is left out. */
  series: RateSeries[];
}

/** Counts each request once: under `allow` with no rule, or under the rule that refused it. `tag` and `shadow` are extra. */
export interface RateSeries {
  domain: string;
  rule: string | null;
  verdict: string;
  /** One count for each second, oldest first. */
  counts: number[];
}

export interface RefusedClient {
  domain: string;
  rule: string | null;
  /** A shadow limit would have refused the client, and did not. */
  shadow: boolean;
  /** The rule is a descriptor tree's limit, so a search does not find the key. */
  tree: boolean;
  label: string;
  key: string;
  last_10s: number;
  last_5m: number;
  /** The last refusal is this old. */
  age: number;
}

/** A row of `GET /v1/budgets`, which answers `{ budgets: Budget[] }`. */
export interface Budget {
  domain: string;
  rule: string;
  limit: string;
  /** The attributes that the budget is counted by. It is empty if all clients share the budget. */
  key: string;
  /** This is null for a budget with a key, and while the store is down. It leaves out `leased`. */
  spent: number | null;
  /** Instances hold this much in leases, and have not spent it. It is null for a budget with no `lease`. */
  leased: number | null;
  ceiling: number;
  policy_ceiling: number;
  /** The window ends in this time. It is null while the store is down. */
  reset: number | null;
  /** The highest spenders come first. The list is null while the store is down. */
  spenders: Spender[] | null;
  /** This is false while the store is still being searched for the budget's keys. */
  spenders_complete: boolean;
}

/** With a budget's key, `spent` is that key's stored count. Without, it is what running instances charged, before refunds. */
export interface Spender {
  label: string;
  key: string;
  spent: number;
  leased: number | null;
}

export type BanKind = "ban" | "shadow" | "block" | "lock";

/** A page of `GET /v1/bans`. */
export interface BansPage {
  bans: Ban[];
  next: string | null;
}

export interface Ban {
  /** `POST /v1/lift` takes this id, and answers 404 if there is nothing left to lift. */
  id: string;
  kind: BanKind;
  domain: string;
  rule: string | null;
  label: string;
  key: string;
  /** This is null for a ban that never ends. */
  ends_in: number | null;
  needs_previous_secret: boolean;
  /** The loaded policy no longer has the limit that set the ban. */
  unused: boolean;
}

/** The body of `POST /v1/search`: what a person typed, or the `key` of a row. */
export type SearchRequest = { query: string } | { key: string };

export interface SearchResult {
  /** Lists each way in which a domain could read the query. */
  clients: Client[];
  /** Lists what running instances have refused these clients in the last five minutes, really or in shadow mode. */
  refusals: RefusedClient[];
  /** Whatever refuses the client now comes first. */
  records: ClientRecord[];
  /** This is false if the search stopped at its limit of time or records. */
  complete: boolean;
}

export interface Client {
  domain: string;
  label: string;
  /** `POST /v1/block` and `POST /v1/explain` take these. It is null if the client cannot be blocked by them. */
  attributes: Record<string, string> | null;
  /** This is true if any record was found under this reading. */
  has_records: boolean;
  /** `POST /v1/messages` takes these. It is null unless the instance has a record and codes go to the client. */
  messages: Record<string, string> | null;
  /** The client is on the policy's `allow` list. */
  exempt: boolean;
}

/** `POST /v1/messages` gives this. */
export interface Story {
  to: string;
  since: string;
  timezone: string;
  /** The oldest event comes first. */
  events: StoryEvent[];
  /** This is false if earlier events were left out. */
  complete: boolean;
  /** This is true if part of the record could not be searched. */
  other_secret: boolean;
}

export interface StoryEvent {
  /** This has the offset of the policy's time zone. */
  at: string;
  kind: string;
  result: string;
  purpose: string;
  channel: string | null;
  message_id: string | null;
  provider: string | null;
  provider_message_id: string | null;
  detail: string | null;
  cost: number;
}

export interface ClientRecord {
  /** `POST /v1/lift` takes this id, and frees exactly this record. It is null if there is nothing of the client's to free. */
  id: string | null;
  kind: BanKind | "counter";
  domain: string;
  rule: string | null;
  limit: string | null;
  label: string;
  key: string;
  used: number | null;
  /** For a limit with a `lease`, instances are known to hold this much beyond `used`. */
  leased: number | null;
  capacity: number | null;
  /** The counter has room again as soon as a request ends. */
  in_flight: boolean;
  /** The ban ends, or a full counter has room again, or another counter is empty, in this time. Null means never. */
  ends_in: number | null;
  /** Says what the record does to the client's next request, such as `reject`, `ban`, `challenge` or `tag`. */
  effect: string | null;
  /** The effect holds only for some values of these attributes, which the search did not have. */
  depends_on: string[];
  /** Other clients share this record, as they share a number's prefix or a blocked network. */
  shared: boolean;
}

/** The answer of `POST /v1/customer`. */
export interface Customer {
  /** This is false if nothing is stored about the customer under any of these limits. */
  stored: boolean;
  /** Has an entry for each attribute that the limits' tables are by. `name` is null for a table's default. */
  plans: { attribute: string; name: string | null; known: boolean }[];
  limits: CustomerLimit[];
  /** This many more limits count by the customer. */
  omitted: number;
}

export interface CustomerLimit {
  domain: string;
  rule: string;
  /** `POST /v1/override` takes this name and these attributes. `POST /v1/credit` takes the attributes. */
  limit: string;
  attributes: Record<string, string>;
  /** Describes the limit with the customer's own numbers. */
  own_limit: string;
  counter_id: string;
  label: string;
  key: string;
  is_balance: boolean;
  /** For a balance, this is what was spent since the latest top-up. */
  used: number;
  /** This and the next two amounts are null if they are unlimited. */
  capacity: number | null;
  /** Only a balance goes below zero. */
  remaining: number | null;
  /** The customer has this amount without an override. */
  policy_amount: number | null;
  /** The open window ends in this time. It is null for a limit that has no windows. */
  ends_in: number | null;
  override: Override | null;
  /** Lists the open window, and then the ended ones that have any use. It is null for a limit without `retain`. */
  windows: WindowUsage[] | null;
}

export interface Override {
  to: number | "unlimited";
  /** This is null for an override that lasts until it is cleared. */
  ends_in: number | null;
  reason: string | null;
}

export interface WindowUsage {
  /** The times have the offset of the policy's time zone. */
  window_start: string;
  window_end: string;
  used: number;
  /** This is null if the customer was unlimited. */
  limit: number | null;
  plan: string | null;
}

/** `POST /v1/override` gives this when it sets an override. */
export interface OverrideResult {
  override: Override;
  /** The limit is a tripped budget, which refuses the customer whatever the override. */
  tripped: boolean;
}

/** The answer of `POST /v1/credit`. */
export interface CreditResult {
  id: string;
  add: number;
  /** This is false if the id had already been credited. */
  applied: boolean;
  /** This is null if the balance is unlimited. */
  balance: number | null;
}

/** A page of `POST /v1/history`, newest first. It may be empty and still have a next one. */
export interface HistoryPage {
  changes: Change[];
  next: string | null;
}

export interface Change {
  /** This has the offset of the policy's time zone. */
  at: string;
  kind: string;
  domain: string;
  rule: string | null;
  limit: string | null;
  label: string;
  before: string | null;
  after: string | null;
  /** A credit has the id that it was given. */
  id: string | null;
  reason: string | null;
}

/** The answer of `POST /v1/explain`. */
export interface Explanation {
  decision: string;
  rule: string | null;
  message: string | null;
  retry_after: number | null;
  /** If the input left out attributes on which the decision depends, this sentence says what was assumed. */
  assumed: string | null;
  /** With `local`, the store is down and the counts are this instance's alone. */
  counts: "store" | "local" | "none";
  tags: string[];
  ignored: string[];
  attributes: { name: string; value: string | null; state: "read" | "missing" | "unreadable" | "ambiguous" }[];
  rules: ExplainedRule[];
}

export interface ExplainedRule {
  name: string;
  applies: boolean;
  reason: string | null;
  key: string | null;
  counters: ExplainedCounter[];
}

export interface ExplainedCounter {
  limit: string;
  key: string;
  used: number | null;
  remaining: number | null;
  reset: number | null;
  banned: boolean;
  ban_ends_in: number | null;
  arithmetic?: string;
  fits: boolean;
}

/** The answer of `GET /v1/policy?search=TEXT&offset=N`. Each text is as it was written, with aliases expanded. */
export interface PolicyPage {
  domains: { name: string; digest: string; rule_count: number; block: string | null; allow: string | null }[];
  /** Holds at most 50 of the rules that contain the search text, in the files' order. */
  rules: WrittenRule[];
  /** This many rules contain the search text. */
  total: number;
}

export interface WrittenRule {
  domain: string;
  name: string;
  /** Holds the rule's other keys, such as `when` and `key`, in the file's order. */
  settings: { name: string; value: string }[];
  limits: string[];
}
