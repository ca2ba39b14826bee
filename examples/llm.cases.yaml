# These cases test the policy for language models; docs/testing.md explains them.
#
#   tidegate test examples/llm.cases.yaml
policy: llm.yaml

x-prompt: &prompt { model: big-1, max_tokens: 30000, messages: [{ role: user, content: Hello }] }
x-chat: &chat { method: POST, path: /v1/chat/completions, key: sk-1, body: *prompt }

cases:
  - name: open streams hold their reservations, and give back what they did not use
    steps:
      - { request: *chat, times: 2, expect: allow }
      - { request: *chat, id: third, expect: allow }
      - { request: *chat, expect: { verdict: reject, rule: tokens } }
      - { finish: third, outcome: 200, usage: { input: 8, output: 100 } }
      - { request: *chat, expect: allow }

  - name: a key spends at most 50 a day
    start: 2029-01-10 12:00
    steps:
      - { request: *chat, outcome: 200, usage: { input: 10M, output: 1.33M }, expect: allow }
      - { wait: 2m }
      - { request: *chat, expect: { verdict: reject, rule: spend } }
      - { request: { <<: *chat, key: sk-2 }, expect: allow }

  - name: an error of the server is free
    steps:
      - { request: *chat, times: 10, outcome: 503, expect: allow }

  - name: a call needs a key and a model with a price
    steps:
      - { request: { <<: *chat, key: "" }, expect: invalid }
      - { request: { <<: *chat, body: { <<: *prompt, model: unknown } }, expect: invalid }
      - { request: { method: GET, path: /v1/models }, expect: allow }
