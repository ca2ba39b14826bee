# This policy limits the tokens and the money that each API key can spend on a language model. It goes with
# envoy/llm.yaml and nginx/llm.conf; docs/llm.md explains the choices.
#
#   tidegate serve --config examples/llm.yaml --store redis://127.0.0.1:6379
#
# Without --store, a restart forgets what has been spent.
domain: llm

# Tidegate does not check a key. The model's server must refuse one that it does not know.
attributes:
  key: { header: [authorization, x-api-key, api-key], type: secret } # OpenAI's, Anthropic's and Azure's
  model: { body: model }

llm:
  path: /* # Many servers answer both with and without /v1.
  default_max_tokens: 4096 # Reserved for a request that names no maximum.
  hidden_input_tokens: 8192 # Reserved for a stored conversation, a document's id or the provider's own tools.

# Put your own models here, with their prices for a million tokens. Any other model is refused.
x-prices: &prices
  by: model
  per: 1M
  prices:
    "big-*": { input: 3, cached_input: 0.3, cache_write: 3.75, output: 15 }
    "small-*": { input: 0.15, cached_input: 0.075, output: 0.6 }
    "embed-*": { input: 0.02 }

rules:
  - name: tokens
    key: [key]
    limits: [{ sliding: 100k/minute, cost: { tokens: total } }]

  - name: spend
    key: [key]
    limits: [{ budget: 50/day, cost: *prices }]

  # This bounds the bill, however many keys there are.
  - name: total-spend
    limits: [{ budget: 500/day, cost: *prices }]

  # A call without a key would escape the first two rules. Only a request that uses a model has this attribute.
  - name: key-required
    when: { llm.input_tokens: { present: true } }
    key: [key]
    if_missing: refuse

# Alerts go to the log. To get them in a chat too:
# alerts: { webhook_env: ALERT_WEBHOOK }
