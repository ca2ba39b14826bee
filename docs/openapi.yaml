openapi: 3.1.0
info:
  title: Tidegate
  version: 0.1.0
  description: The routes tagged Decisions are served on the `--http` port. The others are served on the `--admin` port.
  license: { name: Apache-2.0, identifier: Apache-2.0 }
servers: [{ url: "http://127.0.0.1:8080" }, { url: "http://127.0.0.1:6070" }]
tags:
  - { name: Decisions, description: Routes for applications and proxies. This port trusts its callers }
  - { name: Admin, description: "Routes for operators. Without TIDEGATE_ADMIN_TOKEN, they answer only on loopback, and refuse cross-origin requests" }
  - { name: Probes, description: Metrics and health checks. They need no token }

paths:
  /v1/check:
    post:
      tags: [Decisions]
      summary: Decide whether a request may pass, and count it
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, attributes: { user: ada, ip: 198.51.100.7 } }
            schema:
              type: object
              required: [domain]
              additionalProperties: false
              properties:
                domain: { type: string }
                attributes: { $ref: "#/components/schemas/Attributes" }
                cost: { type: [integer, string] }
                captcha_token: { type: string }
                dry_run: { type: boolean }
      responses:
        "200": { $ref: "#/components/responses/Decision" }
        default: { $ref: "#/components/responses/Refusal" }
  /v1/report:
    post:
      tags: [Decisions]
      summary: Report how a request ended, using the ticket from its decision, or report a code by its number
      requestBody:
        required: true
        content:
          application/json:
            example: { ticket: …, status: 200, usage: { bytes: 512 } }
            schema:
              type: object
              oneOf: [{ required: [ticket] }, { required: [domain, attributes, outcome] }]
              additionalProperties: false
              properties:
                ticket: { type: string }
                domain: { type: string, description: "With `attributes`, in place of a ticket: report on the latest send to that number" }
                attributes: { $ref: "#/components/schemas/Attributes" }
                status: { type: [integer, string] }
                outcome: { type: [string, integer], description: "Send `success`, `failure` or `undelivered` here instead of a status. By number, send `verified` or `undelivered`" }
                usage: { type: object, additionalProperties: { type: [number, string, "null"] } }
                alive: { type: boolean, description: "Send true instead of a status to renew the ticket of a request that is still running" }
      responses:
        "204": { description: The ticket was settled or renewed }
        default: { $ref: "#/components/responses/Error" }
  /v1/codes/send:
    post:
      tags: [Decisions]
      summary: Queue a message with a one-time code
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, purpose: login, attributes: { phone: "+8613800138000" } }
            schema:
              type: object
              required: [domain, purpose]
              additionalProperties: false
              properties:
                domain: { type: string }
                purpose: { type: string }
                attributes: { $ref: "#/components/schemas/Attributes" }
                captcha_token: { type: string }
                channel: { enum: [sms, voice], description: "Without it, the purpose chooses" }
      responses:
        "202": { $ref: "#/components/responses/Decision" }
        default: { $ref: "#/components/responses/Refusal" }
  /v1/codes/verify:
    post:
      tags: [Decisions]
      summary: Verify a one-time code, and use it up
      description: The status is 400 if the code is wrong, expired or unknown. It is 429 if too many wrong guesses have locked the number
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, purpose: login, attributes: { phone: "+8613900139000" }, code: "123456" }
            schema:
              type: object
              required: [domain, purpose, code]
              additionalProperties: false
              properties:
                domain: { type: string }
                purpose: { type: string }
                attributes: { $ref: "#/components/schemas/Attributes" }
                captcha_token: { type: string }
                code: { type: string }
      responses:
        "200": { $ref: "#/components/responses/Decision" }
        default: { $ref: "#/components/responses/Refusal" }
  /v1/codes/{id}:
    get:
      tags: [Decisions]
      summary: Get the delivery state of a one-time code's message
      parameters: [{ name: id, in: path, required: true, schema: { type: string } }]
      responses:
        "200":
          description: The message's state
          content:
            application/json:
              schema:
                type: object
                required: [state]
                additionalProperties: false
                properties:
                  state: { enum: [queued, sent, failed, expired, cancelled] }
                  provider: { type: string }
                  provider_message_id: { type: string }
                  receipt: { enum: [delivered, undelivered] }
                  error: { type: string }
        default: { $ref: "#/components/responses/Error" }
  /v1/auth-request/{domain}:
    get:
      tags: [Decisions]
      summary: Decide a request for NGINX's auth_request
      description: &nginx_call >-
        Tidegate reads X-Tidegate-Peer, X-Tidegate-Method, X-Tidegate-Host, X-Tidegate-Uri and the client's own headers.
        X-Tidegate-Uri is required. With /repeat in front of the path, the call is checked but not charged.
      parameters: [{ $ref: "#/components/parameters/Domain" }]
      responses:
        "200": { description: "The request is allowed. X-Tidegate-Ticket and X-Tidegate-Tags may be set" }
        "403": { description: "The request is refused. X-Tidegate-Status and X-Tidegate-Body hold the response for the client. Retry-After may be set" }
        default: { $ref: "#/components/responses/Error" }
  /v1/gate/{domain}:
    post:
      tags: [Decisions]
      summary: Decide a request that NGINX proxies with its own method and body, for rules that read the body
      description: *nginx_call
      parameters: [{ $ref: "#/components/parameters/Domain" }]
      responses:
        "200": { description: "The request is allowed. X-Accel-Redirect sends NGINX on to the application" }
        default: { $ref: "#/components/responses/Error" }
  /v1/forward-auth/{domain}:
    get:
      tags: [Decisions]
      summary: Decide a request for the forward auth of Traefik, Caddy or APISIX
      description: >-
        The call may have any method, and may carry the client's body. Tidegate reads the four headers below and the client's
        own headers. It ignores the call's query and every X-Tidegate header.
      parameters:
        - { $ref: "#/components/parameters/Domain" }
        - { name: X-Forwarded-Method, in: header, required: true, schema: { type: string } }
        - { name: X-Forwarded-Uri, in: header, required: true, schema: { type: string } }
        - { name: X-Forwarded-Host, in: header, required: true, schema: { type: string } }
        - { name: X-Forwarded-For, in: header, required: true, schema: { type: string } }
      responses:
        "200": { description: "The request is allowed. X-Tidegate-Ticket and X-Tidegate-Tags may be set" }
        "429": { description: "The request is refused, and this is the response for the client. The policy may choose another status" }
        default: { $ref: "#/components/responses/Error" }

  /v1/explain:
    post:
      tags: [Admin]
      summary: Show how a request is read and which rules apply, without charging it
      security: &token [{ token: [] }, {}]
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, attributes: { user: ada }, headers: ["accept: text/html"] }
            schema:
              type: object
              required: [domain]
              additionalProperties: false
              properties:
                domain: { type: string }
                attributes: &named { type: object, additionalProperties: { type: string } }
                headers: &texts { type: array, items: { type: string } }
                body: &text_or_null { type: [string, "null"] }
                cost: &whole_or_null { type: [integer, "null"] }
      responses:
        "200":
          description: The explanation
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  decision: { $ref: "#/components/schemas/Verdict" }
                  rule: *text_or_null
                  message: *text_or_null
                  retry_after: *whole_or_null
                  assumed: { type: [string, "null"], description: "What was assumed, if the input left out attributes on which the decision depends" }
                  counts: { enum: [store, local, none], description: "With `local`, the store is down and the counts are this instance's alone" }
                  tags: *texts
                  ignored: *texts
                  attributes:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        name: { type: string }
                        value: *text_or_null
                        state: { enum: [read, missing, unreadable, ambiguous] }
                  rules:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        name: { type: string }
                        applies: { type: boolean }
                        reason: { type: [string, "null"], description: Why the rule does not apply }
                        key: *text_or_null
                        counters: { type: array, items: { $ref: "#/components/schemas/Counter" } }
        default: { $ref: "#/components/responses/Error" }
  /v1/search:
    post:
      tags: [Admin]
      summary: Find a client's counters, bans, blocks and code locks in every domain
      description: It fails with 503 while the store is down
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            example: { query: ada }
            schema:
              type: object
              minProperties: 1
              maxProperties: 1
              additionalProperties: false
              properties:
                query: { type: string, description: "A value in any spelling, or up to 16 of NAME=VALUE. At most 16,384 bytes" }
                key: { type: string, description: The `key` of a row in another response }
      responses:
        "200":
          description: What concerns the client
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  clients:
                    description: Each way in which a domain could read the query
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        domain: { type: string }
                        label: { type: string }
                        attributes: { type: [object, "null"], additionalProperties: { type: string }, description: "What /v1/block and /v1/explain take, or null if the client cannot be blocked by them" }
                        has_records: { type: boolean }
                        messages: { type: [object, "null"], additionalProperties: { type: string }, description: "What /v1/messages takes, or null unless the instance has a record and codes go to the client" }
                        exempt: { type: boolean, description: "True if the client is on the policy's `allow` list" }
                  refusals: { description: What running instances have refused these clients in the last five minutes. Rows with `shadow` are not real refusals, type: array, items: { $ref: "#/components/schemas/RefusedClient" } }
                  records: &records { description: "Whatever refuses the client comes first. A counter at zero, or one that all clients share, is listed only if it refuses the client", type: array, items: { $ref: "#/components/schemas/Record" } }
                  complete: &complete { type: boolean, description: False if the search stopped at its limit of time or records }
        default: { $ref: "#/components/responses/Error" }
  /v1/inspect:
    post:
      tags: [Admin]
      summary: Show a client's counters and bans
      description: With no attribute, this shows the counters that all clients share
      security: *token
      requestBody: { $ref: "#/components/requestBodies/Client" }
      responses:
        "200": { $ref: "#/components/responses/ClientCounters" }
        default: { $ref: "#/components/responses/Error" }
  /v1/reset:
    post:
      tags: [Admin]
      summary: Clear a client's counters and lift its bans
      description: The response shows the counters as they were before the reset
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, attributes: { user: ada } }
            schema:
              type: object
              required: [domain]
              additionalProperties: false
              properties:
                domain: { type: string }
                attributes: *named
                rule: { type: [string, "null"], description: "Clears only this rule, including its budgets, balances and retained quotas. If it is absent, every rule is cleared, but those are kept" }
                reason: { $ref: "#/components/schemas/Reason" }
      responses:
        "200": { $ref: "#/components/responses/ClientCounters" }
        default: { $ref: "#/components/responses/Error" }
  /v1/block:
    post:
      tags: [Admin]
      summary: Refuse a client or a network on every instance
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, attributes: { user: ada }, for: 1h }
            schema:
              type: object
              required: [domain, attributes]
              additionalProperties: false
              properties:
                domain: { type: string }
                attributes: { allOf: [*named], description: "A private attribute's value may be `#DIGEST`, as in a row's `key`" }
                for: { type: [string, "null"], description: "How long the block lasts. If it is absent, the block lasts until it is removed" }
                reason: { $ref: "#/components/schemas/Reason" }
      responses: &block
        "200":
          description: The block
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  domain: { type: string }
                  key: { type: string }
                  ends_in: *whole_or_null
                  widened: { type: boolean, description: True if an IPv6 address was widened to its network }
        default: { $ref: "#/components/responses/Error" }
  /v1/unblock:
    post:
      tags: [Admin]
      summary: Remove the block that has exactly these attributes
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, attributes: { user: ada } }
            schema:
              type: object
              required: [domain, attributes]
              additionalProperties: false
              properties:
                domain: { type: string }
                attributes: *named
                reason: { $ref: "#/components/schemas/Reason" }
      responses: *block
  /v1/bans:
    get:
      tags: [Admin]
      summary: List one page of the active bans, blocks and code locks
      description: A page may be empty, or may repeat an entry of an earlier page
      security: *token
      parameters:
        - { name: domain, in: query, schema: { type: string } }
        - { name: cursor, in: query, schema: { type: string }, description: The previous page's `next` }
      responses:
        "200":
          description: One page of bans and blocks
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  next: *text_or_null
                  bans: &bans { type: array, items: { $ref: "#/components/schemas/Ban" } }
        default: { $ref: "#/components/responses/Error" }
  /v1/usage:
    get:
      tags: [Admin]
      summary: List one page of what each key has used of a rule's `fixed` limits, budgets and balances
      description: A page may be empty, and repeats no row. After a 409 with the error `report_interrupted`, start again
      security: *token
      parameters:
        - { name: domain, in: query, required: true, schema: { type: string } }
        - { name: rule, in: query, required: true, schema: { type: string } }
        - name: window
          in: query
          schema: &usage_window { type: string, description: "`current` (the default), `previous`, `all`, a month such as 2026-11, a day or a time" }
        - { name: cursor, in: query, schema: { type: string }, description: The previous page's `next` }
      responses: &usage_responses
        "200":
          description: One row for each key, limit and window
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  next: *text_or_null
                  key_attributes: { type: array, items: { type: string } }
                  notes: { type: array, items: { type: string }, description: Why the windows of some limits are left out }
                  usage:
                    type: array
                    items: &usage_row
                      type: object
                      additionalProperties: false
                      properties:
                        attributes: { type: object, additionalProperties: { type: string }, description: "A private or long value is `#` and its digest" }
                        key: { type: string, description: The key as the store has it }
                        limit_name: { type: string }
                        plan: *text_or_null
                        used: { type: number }
                        limit: { type: [number, "null"], description: Null means unlimited }
                        remaining: { type: [number, "null"], description: Only a balance goes below 0 }
                        window_start: { type: [string, "null"], format: date-time, description: "For a balance, the time of the latest top-up" }
                        window_end: { type: [string, "null"], format: date-time }
        default: { $ref: "#/components/responses/Error" }
    post:
      tags: [Admin]
      summary: Read what one key has used, without charging it
      description: The open window has a row even if nothing is used. Without `attributes`, it pages through all keys as GET does
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, rule: pair, attributes: { user: ada, ip: 198.51.100.7 } }
            schema:
              type: object
              required: [domain, rule]
              additionalProperties: false
              properties:
                domain: { type: string }
                rule: { type: string }
                attributes: { type: object, additionalProperties: { type: string }, description: "The rule's key, and any attribute of its limits' tables or `starts`" }
                window: *usage_window
                cursor: { type: string }
      responses: *usage_responses
  /v1/customer:
    post:
      tags: [Admin]
      summary: Show a customer's plan, and each limit whose whole key is among the attributes
      description: It charges nothing, and also answers for a customer who has sent no request. It fails with 503 while the store is down
      security: *token
      requestBody: { $ref: "#/components/requestBodies/Client" }
      responses:
        "200":
          description: The customer's plan and limits
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  stored: { type: boolean, description: "False if the store has no count, balance, override or ended window of the customer" }
                  omitted: { type: integer, description: "How many limits are left out: the unused ones among more than 20, and all after the first 100" }
                  plans:
                    description: One for each attribute that a limit's table is by, unless the request gave its value
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        attribute: { type: string }
                        name: { type: [string, "null"], description: "Null for a table's default, and if the plan is not known" }
                        known: { type: boolean, description: False if no counter has recorded the plan }
                  limits:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        domain: { type: string }
                        rule: { type: string }
                        limit: { type: string, description: What /v1/override takes as `limit` }
                        attributes: { type: object, additionalProperties: { type: string }, description: What /v1/override and /v1/credit take }
                        own_limit: { type: string, description: The limit with the customer's own numbers }
                        counter_id: { type: string, description: "The id that /v1/search gives the limit's counter, if it may be lifted" }
                        label: { type: string }
                        key: { type: string }
                        is_balance: { type: boolean }
                        used: { type: number, description: "For a balance, what was spent since the latest top-up" }
                        capacity: { type: [number, "null"], description: Null means unlimited }
                        remaining: { type: [number, "null"], description: Null means unlimited. Only a balance goes below 0 }
                        policy_amount: { type: [number, "null"], description: The amount without an override. Null means unlimited }
                        ends_in: { type: [integer, "null"], description: "Seconds until the open window ends, or null for a limit without windows" }
                        override: { oneOf: [{ $ref: "#/components/schemas/Override" }, { type: "null" }] }
                        windows: { type: [array, "null"], maxItems: 120, items: *usage_row, description: "The open window, then the latest ended ones that have any use. Null without `retain`" }
        default: { $ref: "#/components/responses/Error" }
  /v1/lift:
    post:
      tags: [Admin]
      summary: Free one ban, block, code lock or counter, by its id from /v1/search or /v1/bans
      description: It answers 404 if the record has ended or was lifted already, and 400 for a balance or a retained quota
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            example: { id: … }
            schema:
              type: object
              required: [id]
              additionalProperties: false
              properties: { id: { type: string }, reason: { $ref: "#/components/schemas/Reason" } }
      responses:
        "200":
          description: The record was freed
          content: { application/json: { schema: { type: object, additionalProperties: false, properties: { id: { type: string } } } } }
        default: { $ref: "#/components/responses/Error" }
  /v1/credit:
    post:
      tags: [Admin]
      summary: Top up a balance or take from it, once for each id
      description: >-
        A repeat answers 200 and changes nothing, so send the same call again after a 503 or a timeout. The same id with
        another amount answers 409
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, rule: prepaid, attributes: { user: ada }, add: 100, id: order-1001 }
            schema:
              type: object
              required: [domain, rule, add, id]
              additionalProperties: false
              properties:
                domain: { type: string }
                rule: { type: string }
                attributes: *named
                add: { type: [number, string], description: "An amount with up to six decimals. A negative one takes back" }
                id: { type: [string, integer], description: "Up to 200 bytes, such as an order's number. Each balance has its own ids" }
                reason: { $ref: "#/components/schemas/Reason" }
      responses:
        "200":
          description: The credit has been made, now or earlier
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  domain: { type: string }
                  rule: { type: string }
                  key: { type: string, description: The balance's key. Private values are masked }
                  id: { type: string }
                  add: { type: number }
                  applied: { type: boolean, description: False if the id had already been credited }
                  before: { type: [number, "null"], description: The balance before this call. It is null if it is unlimited }
                  balance: { type: [number, "null"], description: The balance after this call }
        default: { $ref: "#/components/responses/Error" }
  /v1/history:
    get:
      tags: [Admin]
      summary: List one page of the changes that operators have made, newest first
      description: A page has at most 100 changes. It may be empty and still have a next page
      security: *token
      parameters:
        - { name: domain, in: query, schema: { type: string } }
        - { name: rule, in: query, schema: { type: string } }
        - { name: kind, in: query, schema: { type: string }, description: "One kind of change, or several with commas between them" }
        - { name: since, in: query, schema: { type: string }, description: "An age such as `7d`, a date or a time" }
        - { name: until, in: query, schema: { type: string } }
        - { name: cursor, in: query, schema: { type: string }, description: The previous page's `next` }
      responses: &history
        "200":
          description: One page of changes
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  next: *text_or_null
                  changes:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        at: { type: string, description: "The time in RFC 3339, with the offset of the domain's time zone" }
                        kind: { enum: [override, credit, block, unblock, budget, reset, lift] }
                        domain: { type: string }
                        rule: *text_or_null
                        limit: *text_or_null
                        label: { type: string, description: "The client, with private values masked" }
                        key: { type: string, description: "The client, with private values as digests" }
                        before: { type: [string, "null"], description: "What the change replaced, as text for people" }
                        after: *text_or_null
                        id: { type: [string, "null"], description: A credit's id }
                        reason: *text_or_null
        default: { $ref: "#/components/responses/Error" }
    post:
      tags: [Admin]
      summary: List one page of changes, as GET does, and optionally only those to one client
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, attributes: { user: ada } }
            schema:
              type: object
              additionalProperties: false
              properties:
                domain: *text_or_null
                attributes: *named
                rule: *text_or_null
                kind: *text_or_null
                since: *text_or_null
                until: *text_or_null
                cursor: *text_or_null
      responses: *history
  /v1/messages:
    post:
      tags: [Admin]
      summary: Tell what happened to the one-time codes of one phone number
      description: Without `--record` the answer is 404. While the database is down it is 503, with the error `record_unavailable`
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, attributes: { phone: "+86 138 0013 8000" }, since: 7d }
            schema:
              type: object
              required: [domain, attributes]
              additionalProperties: false
              properties:
                domain: { type: string }
                attributes: { type: object, additionalProperties: { type: string }, description: "One phone number, in any spelling" }
                since: &time { type: [string, "null"], description: "An age such as `7d`, or `today`, `yesterday`, a date or a time. Without an offset it is in the policy's time zone" }
                until: *time
      responses:
        "200":
          description: The latest 100 refusals and 500 other events, oldest first
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  to: { type: string, description: "The number, masked" }
                  since: &since { type: string, format: date-time, description: "The start of the period, or of the rows that are kept if that is later" }
                  timezone: { type: string }
                  until: { type: [string, "null"], format: date-time }
                  other_secret: { type: boolean, description: "True if part of the record was written under another secret, and could not be searched" }
                  complete: { type: boolean, description: False if earlier events were left out }
                  events:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        at: { type: string, format: date-time }
                        kind: { enum: [send, refusal, call, receipt, wrong_guess, lock, verification, end] }
                        result: { type: string }
                        purpose: { type: string }
                        channel: { type: [string, "null"] }
                        message_id: { type: [string, "null"] }
                        provider: { type: [string, "null"] }
                        provider_message_id: { type: [string, "null"] }
                        detail: { type: [string, "null"] }
                        cost: { type: number }
        default: { $ref: "#/components/responses/Error" }
  /v1/spend:
    post:
      tags: [Admin]
      summary: Count the messages that were sent, delivered and verified, and what they cost
      description: It fails as /v1/messages does
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, since: 7d, by: [country, provider] }
            schema:
              type: object
              required: [domain]
              additionalProperties: false
              properties:
                domain: { type: string }
                since: *time
                until: *time
                by: &dimensions { type: array, items: { enum: [country, provider, purpose, channel, day] } }
      responses:
        "200":
          description: The groups with the highest cost first. With `day`, they are in the order of their values
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  since: *since
                  until: { type: [string, "null"], format: date-time }
                  timezone: { type: string }
                  by: *dimensions
                  groups:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        group: { type: object, additionalProperties: { type: string }, description: "The group's value for each name in `by`, or an empty text if its events have none" }
                        sent: { type: integer }
                        delivered: { type: integer }
                        verified: { type: integer }
                        cost: { type: number }
                  total:
                    type: object
                    additionalProperties: false
                    properties: { sent: { type: integer }, delivered: { type: integer }, verified: { type: integer }, cost: { type: number } }
        default: { $ref: "#/components/responses/Error" }
  /v1/dead-letters:
    get:
      tags: [Admin]
      summary: List the one-time codes that were not sent, newest first within each domain
      security: *token
      parameters: [{ name: domain, in: query, schema: { type: string } }]
      responses:
        "200":
          description: The messages that were not sent
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  dead_letters:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        at: { type: string, format: date-time }
                        id: { type: string }
                        domain: { type: string }
                        purpose: { type: string }
                        to: { type: string, description: The masked phone number }
                        state: { enum: [failed, expired] }
                        error: { type: string }
        default: { $ref: "#/components/responses/Error" }
  /v1/budgets:
    get:
      tags: [Admin]
      summary: List the budgets
      security: *token
      responses: &budgets
        "200": { $ref: "#/components/responses/Budgets" }
        default: { $ref: "#/components/responses/Error" }
  /v1/budget:
    post:
      tags: [Admin]
      summary: Set a budget's ceiling for its current window
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, rule: spend, ceiling: "750" }
            schema:
              type: object
              required: [domain, rule, ceiling]
              additionalProperties: false
              properties:
                domain: { type: string }
                rule: { type: string }
                limit: { type: [string, "null"], description: "If the rule has several budgets, the label of the one to change, or a part of it" }
                ceiling: { type: string, description: "The new ceiling, as an exact decimal. `0` stops all spending, and `policy` restores the policy's ceiling" }
                reason: { $ref: "#/components/schemas/Reason" }
      responses: *budgets
  /v1/override:
    post:
      tags: [Admin]
      summary: Set or clear one key's own amount of a limit
      description: Give either `to` or `clear`. Clearing answers 404 if the key has no override
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            example: { domain: shop, rule: api, attributes: { user: acme }, to: 5000, for: 7d }
            schema:
              type: object
              required: [domain, rule]
              additionalProperties: false
              properties:
                domain: { type: string }
                rule: { type: string }
                attributes: { type: object, additionalProperties: { type: string }, description: Every part of the rule's key }
                to: { type: [number, string, "null"], description: "An amount as a policy writes it, or `unlimited`" }
                clear: { type: boolean, description: "Without `limit`, it clears all of the key's overrides in the rule" }
                limit: { type: [string, "null"], description: "A part of a limit's label. The default is the rule's only `fixed` limit or budget, or else its only limit" }
                for: { type: [string, "null"], description: "How long the override lasts. If it is absent, the override lasts until it is cleared" }
                reason: { $ref: "#/components/schemas/Reason" }
      responses:
        "200":
          description: The new override, and those that the call replaced or cleared
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  override: { oneOf: [{ $ref: "#/components/schemas/Override" }, { type: "null" }] }
                  before: &overrides { type: array, items: { $ref: "#/components/schemas/Override" } }
                  tripped: { type: boolean, description: "The limit is a tripped budget, which refuses the key whatever its override" }
        default: { $ref: "#/components/responses/Error" }
  /v1/overrides:
    get:
      tags: [Admin]
      summary: List one page of the overrides in force, in no order
      description: A page may be empty and still have a next one
      security: *token
      parameters:
        - { name: domain, in: query, schema: { type: string } }
        - { name: rule, in: query, schema: { type: string } }
        - { name: cursor, in: query, schema: { type: string }, description: The previous page's `next` }
      responses:
        "200":
          description: One page of overrides
          content:
            application/json:
              schema: { type: object, additionalProperties: false, properties: { next: *text_or_null, overrides: *overrides } }
        default: { $ref: "#/components/responses/Error" }
  /v1/policy:
    get:
      tags: [Admin]
      summary: Show this instance's loaded rules as they were written
      description: >-
        Each value is one line of YAML, with aliases and merges expanded and private values masked. A list or map is cut
        after 20 entries, and a text after 1,024 bytes, with a count of the rest.
      security: *token
      parameters:
        - { name: search, in: query, description: Lists only the rules whose shown text contains this in any letter case, schema: { type: string } }
        - { name: offset, in: query, description: Skips this many of the rules that were found, schema: { type: integer, minimum: 0 } }
      responses:
        "200":
          description: Every domain, and one page of rules
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  domains:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        name: { type: string }
                        digest: { type: string, pattern: "^[0-9a-f]{8}$", description: "Changes with any value in the file, but not with comments, spacing or line ends" }
                        rule_count: { type: integer }
                        block: { type: [string, "null"] }
                        allow: { type: [string, "null"] }
                  rules:
                    type: array
                    maxItems: 50
                    description: Ordered by the domain's name, and then as in the file
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        domain: { type: string }
                        name: { type: string }
                        settings:
                          type: array
                          description: The rule's keys other than `name` and `limits`
                          items:
                            type: object
                            additionalProperties: false
                            properties: { name: { type: string }, value: { type: string } }
                        limits: { type: array, items: { type: string } }
                  total: { type: integer, description: How many rules were found on all pages together }
        default: { $ref: "#/components/responses/Error" }
  /v1/status:
    get:
      tags: [Admin]
      summary: Show this instance's loaded policies, and the keys that it has recently refused most
      security: *token
      responses:
        "200":
          description: The status. It lists at most 500 rules and 20 keys for each domain
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  version: { type: string }
                  store: { enum: [memory, redis] }
                  may_change: { type: boolean, description: False if the caller has sent the token that only reads }
                  domains:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        name: { type: string }
                        rule_count: { type: integer }
                        rules:
                          type: array
                          items:
                            type: object
                            additionalProperties: false
                            properties: { name: { type: string }, key: { type: string }, limits: *texts }
                        most_refused: &refusal_counts
                          type: array
                          items:
                            type: object
                            additionalProperties: false
                            properties: { rule: { type: string }, key: { type: string }, count: { type: integer } }
                        would_refuse: *refusal_counts
        default: { $ref: "#/components/responses/Error" }

  /v1/trees:
    get:
      tags: [Admin]
      summary: List the domains that descriptor trees have
      description: "`tidegate ratelimit` serves the routes under /v1/trees too, on its debug port"
      security: *token
      responses:
        "200":
          description: The domains
          content:
            application/json:
              schema: { type: object, additionalProperties: false, properties: { domains: *texts, has_policies: { type: boolean } } }
        default: { $ref: "#/components/responses/Error" }
  /v1/trees/explain:
    post:
      tags: [Admin]
      summary: Show how a descriptor tree would decide a call, without charging it
      security: *token
      requestBody: &tree_call
        required: true
        content:
          application/json:
            example: { domain: edge, descriptors: [{ entries: [{ key: user, value: ada }] }] }
            schema:
              description: Envoy's RateLimitRequest as JSON, which envoyproxy/ratelimit's /json takes too
              type: object
              required: [domain]
              properties: { domain: { type: string }, descriptors: { type: array, items: { type: object } }, hitsAddend: { type: integer } }
      responses:
        "200":
          description: The explanation
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  decision: { enum: [allow, reject, error], description: "It is `error` while the store is down" }
                  descriptors:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        entries:
                          type: array
                          items:
                            type: object
                            additionalProperties: false
                            properties:
                              entry: { type: string }
                              matches: { type: [string, "null"], description: "The tree's entry, as KEY=VALUE, or as KEY if it takes any value" }
                              passed_over: *texts
                        counter: &tree_counter
                          type: [object, "null"]
                          additionalProperties: false
                          properties:
                            rule: { type: string }
                            limit: { type: string }
                            shadow: { type: boolean }
                            key: { type: string }
                            count:
                              description: The counter before the call. `fits` says whether it has room for the call
                              type: [object, "null"]
                              additionalProperties: false
                              properties: { used: { type: integer }, remaining: { type: integer }, reset: { type: integer }, fits: { type: boolean } }
                        effect: { enum: [reject, shadow, null] }
                        notes: *texts
        default: { $ref: "#/components/responses/Error" }
  /v1/trees/inspect:
    post:
      tags: [Admin]
      summary: Show the counters of descriptors, and those nested under them that need no further value
      description: With no descriptor, this shows the counters that all clients share
      security: *token
      requestBody: *tree_call
      responses:
        "200":
          description: The counters
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties: { domain: { type: string }, counters: { type: array, items: *tree_counter }, notes: *texts }
        default: { $ref: "#/components/responses/Error" }

  /v1/fleet:
    get:
      tags: [Admin]
      summary: Show all instances that share the store, with their rates and their most refused clients
      description: Other instances start to publish their figures when this route is called, and stop 15 seconds after the last call
      security: *token
      responses:
        "200":
          description: The fleet. Times are in seconds
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties:
                  store: { enum: [memory, redis] }
                  store_error: { type: [string, "null"], description: "While this is set, the other fields cover only this instance" }
                  instances:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      properties:
                        id: { type: string }
                        name: { type: string, description: The host's name and the admin port }
                        is_self: { type: boolean }
                        version: { type: string }
                        policy_digest: { type: string, description: A digest of all loaded policies together }
                        state: { enum: [ready, stopping, silent] }
                        age: { type: integer, description: The age of the instance's last report }
                        uptime: { type: integer }
                        store_up: { type: boolean }
                        reload_failed: { type: boolean }
                        figures: { enum: [included, awaited, other_secret], description: "Whether the rates, refusals and spenders include this instance" }
                  unreported_instances: { type: integer, description: "The instances that use the store but send no report, as version 0.1.0 does" }
                  rates:
                    type: object
                    additionalProperties: false
                    properties:
                      age: { type: integer, description: The time since the last counted second ended }
                      seconds: { type: integer, description: "The number of counts in each series, at most 120" }
                      series:
                        description: Each request counts once, under `allow` or `error` with no rule, or under the rule that refused it. `tag` and `shadow` are extra. Beyond the 100 busiest series, `rule` is null
                        type: array
                        items:
                          type: object
                          additionalProperties: false
                          properties:
                            domain: { type: string }
                            rule: { type: [string, "null"] }
                            verdict: { type: string }
                            counts: { type: array, items: { type: integer }, description: "One count for each second, oldest first" }
                  most_refused:
                    description: At most 20 refused clients, and then at most 500 with `shadow`. Each part is ordered by `last_10s` and then by `last_5m`
                    type: array
                    items: { $ref: "#/components/schemas/RefusedClient" }
        default: { $ref: "#/components/responses/Error" }

  /metrics:
    get: { tags: [Probes], summary: Prometheus metrics, responses: { "200": { description: The metrics in Prometheus's text format } } }
  /healthz:
    get: { tags: [Probes], summary: Liveness, responses: { "200": { description: The process is running } } }
  /readyz:
    get:
      tags: [Probes]
      summary: Readiness
      description: An instance stays ready while its store is down
      responses: { "200": { description: The instance is serving }, "503": { description: The instance is shutting down } }

components:
  securitySchemes:
    token: { type: http, scheme: bearer, description: "The value of TIDEGATE_ADMIN_TOKEN, or of TIDEGATE_ADMIN_READ_TOKEN. With the second, a route that changes something answers 403" }
  parameters:
    Domain: { name: domain, in: path, required: true, schema: { type: string } }
  requestBodies:
    Client:
      required: true
      content:
        application/json:
          example: { domain: shop, attributes: { user: ada } }
          schema:
            type: object
            required: [domain]
            additionalProperties: false
            properties: { domain: { type: string }, attributes: *named }
  responses:
    Error:
      description: The call failed
      content: { application/json: { schema: { $ref: "#/components/schemas/Error" } } }
    Decision:
      description: The request is allowed
      content: { application/json: { schema: { $ref: "#/components/schemas/Decision" } } }
    Refusal:
      description: Either the request is refused or the call failed. A refusal has the status and Retry-After that the client should get
      content:
        application/json:
          schema: { oneOf: [{ $ref: "#/components/schemas/Decision" }, { $ref: "#/components/schemas/Error" }] }
    ClientCounters:
      description: The client's counters
      content:
        application/json:
          schema:
            type: object
            additionalProperties: false
            properties:
              domain: { type: string }
              blocked: { type: boolean }
              counters: { type: array, items: { $ref: "#/components/schemas/Counter" } }
              records: *records
              complete: *complete
              kept: { description: "The budgets, balances and retained quotas that a reset did not clear", type: array, items: { $ref: "#/components/schemas/Counter" } }
              lifted: { description: The bans that a reset lifted although their keys have further attributes, allOf: [*bans] }
              standing: { description: The client's bans that are still active after a reset, allOf: [*bans] }
              incomplete:
                description: The rules whose keys need further attributes
                type: array
                items:
                  type: object
                  additionalProperties: false
                  properties: { rule: { type: string }, key: { type: string } }
    Budgets:
      description: The budgets
      content:
        application/json:
          schema:
            type: object
            additionalProperties: false
            properties:
              budgets:
                type: array
                items:
                  type: object
                  additionalProperties: false
                  properties:
                    domain: { type: string }
                    rule: { type: string }
                    limit: { type: string }
                    key: { type: string }
                    spent: { type: [number, "null"], description: "The spend in the current window, without `leased`. It is null for a budget with a key, and while the store is down" }
                    leased: { type: [number, "null"], description: What instances have leased and not spent. It is null with no `lease` and whenever `spent` is null }
                    ceiling: { type: number }
                    policy_ceiling: { type: number, description: The ceiling in the policy file }
                    reset: *whole_or_null
                    spenders:
                      description: The ten highest spenders, or null while the store is down. With a key, `spent` is the stored count. Without, it is what running instances have charged, before refunds
                      type: [array, "null"]
                      items:
                        type: object
                        additionalProperties: false
                        properties: { label: { type: string }, key: { type: string }, spent: { type: number }, leased: { type: [number, "null"] } }
                    spenders_complete: { type: boolean, description: "False while the store is being searched for the budget's keys, or an instance's figures are awaited" }
  schemas:
    Attributes: { type: object, additionalProperties: { type: [string, number, boolean, "null"] } }
    Verdict: { enum: [allow, challenge, unavailable, reject, ban, invalid, block] }
    Error:
      type: object
      required: [error, message]
      additionalProperties: false
      properties: { error: { type: string }, message: { type: string }, retry_after: { type: integer } }
    Decision:
      type: object
      required: [decision, tags, delay_ms, limits]
      additionalProperties: false
      properties:
        decision: { $ref: "#/components/schemas/Verdict" }
        rule: { type: string }
        message: { type: string }
        retry_after: { type: integer }
        redirect: { type: string }
        body: { type: string, description: "For a refusal, the policy's refusal_body with its values filled in" }
        content_type: { type: string, description: The content type of `body` }
        tags: *texts
        delay_ms: { type: integer }
        id: { type: string, description: "The id of the queued message, when a one-time code was sent" }
        expires_in: { type: integer, description: The seconds until the one-time code expires }
        channel: { enum: [sms, voice], description: How the one-time code's message is sent }
        ticket: { type: string }
        ignored:
          description: The attributes in the request that the policy does not declare. The field is absent if there are none
          type: array
          items: { type: string }
        bandwidth:
          type: object
          additionalProperties: false
          properties: { download: { type: integer }, upload: { type: integer }, after: { type: integer } }
        limits:
          type: array
          items:
            type: object
            required: [rule, limit, remaining, reset]
            additionalProperties: false
            properties:
              rule: { type: string }
              limit: { type: string }
              remaining: { type: number }
              reset: { type: integer }
              shadow: { type: boolean }
              unlimited: { type: boolean }
              used: { type: number, description: "Only a dry run has this, `quota` and `plan`" }
              quota: { type: [number, "null"], description: "The most that the client may use, or null if it is unlimited" }
              plan: { type: string }
    Reason:
      type: [string, "null"]
      maxLength: 500
      description: Why the change is made. /v1/history shows it
    Counter:
      type: object
      additionalProperties: false
      properties:
        balance: { type: boolean, description: True if the counter is a balance. It is absent otherwise }
        rule: { type: string }
        limit: { type: string }
        key: { type: string, description: The counter's key. Private values are masked }
        used: { type: [number, "null"] }
        remaining: { type: [number, "null"] }
        reset: *whole_or_null
        banned: { type: boolean }
        ban_ends_in: *whole_or_null
        unlimited: { type: boolean, description: "It is present if the client's plan or override has no limit" }
        arithmetic: { type: string, description: "For a conversion limit, a sentence that says how the remainder comes about" }
        fits: { type: boolean, description: "Whether the counter has room for the request. Only /v1/explain sets it" }
    RefusedClient:
      type: object
      additionalProperties: false
      properties:
        domain: { type: string }
        rule: { type: [string, "null"] }
        shadow: { type: boolean, description: "A shadow limit would have refused the client, and did not" }
        tree: { type: boolean, description: "The rule is a descriptor tree's limit, so a search does not find the key" }
        label: { type: string, description: "The client, with private values masked" }
        key: { type: string, description: "The client, as a search takes it" }
        last_10s: { type: integer }
        last_5m: { type: integer }
        age: { type: integer, description: The time since the last refusal }
    Record:
      type: object
      additionalProperties: false
      properties:
        id: { type: [string, "null"], description: "What /v1/lift takes, or null for the policy's own `block`, and for a counter that is empty or that all clients share" }
        kind: { enum: [ban, shadow, block, lock, counter] }
        domain: { type: string }
        rule: *text_or_null
        limit: *text_or_null
        label: { type: string }
        key: { type: string }
        used: { type: [number, "null"] }
        leased: { type: [number, "null"], description: "For a limit with a `lease`, what instances are known to hold beyond `used`" }
        capacity: { type: [number, "null"] }
        in_flight: { type: boolean, description: True if the counter has room again as soon as a request ends }
        ends_in: { type: [integer, "null"], description: "The seconds until a ban ends, a full counter has room, or another counter is empty. Null means never" }
        effect: { enum: [block, ban, reject, challenge, tag, null], description: What the record does to the client's next request }
        depends_on: { type: array, items: { type: string }, description: "The effect holds only for some values of these attributes, which the search did not have" }
        shared: { type: boolean, description: "True if other clients share the record, as they share a number's prefix" }
    Override:
      type: object
      additionalProperties: false
      properties:
        id: { type: string, description: /v1/lift takes it }
        domain: { type: string }
        rule: { type: string }
        limit: { type: string }
        label: { type: string, description: "The key's values, with private ones masked" }
        key: { type: string, description: "The key's values, with private ones as digests" }
        to: { oneOf: [{ type: number }, { const: unlimited }] }
        ends_in: { type: [integer, "null"], description: "Seconds, or null if it lasts until it is cleared" }
        reason: *text_or_null
        needs_previous_secret: { type: boolean, description: "It stops working when TIDEGATE_PREVIOUS_SECRET is removed, unless the client sends a request first" }
        unused: { type: boolean, description: No loaded policy has the limit any longer }
    Ban:
      type: object
      additionalProperties: false
      properties:
        id: { type: string }
        kind: { enum: [ban, shadow, block, lock] }
        domain: { type: string }
        rule: *text_or_null
        label: { type: string, description: "The client, for people. Private values are masked" }
        key: { type: string, description: "The client. A ban's private values are digests, and a block's are masked" }
        ends_in: { type: [integer, "null"], description: "The seconds until the ban or block ends, or null if it is permanent" }
        needs_previous_secret: { type: boolean, description: True if the ban or block holds only while TIDEGATE_PREVIOUS_SECRET is set }
        unused: { type: boolean, description: True if the loaded policy no longer has the limit that set the ban }
