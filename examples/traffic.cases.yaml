# These cases test the traffic policy; docs/testing.md explains them.
#
#   tidegate test examples/traffic.cases.yaml
policy: traffic.yaml

x-page: &page { path: /, user: ada }
x-file: &file { path: /files/film.mp4, user: ada }
x-chat: &chat { method: POST, path: /v1/chat/completions, user: ada }

cases:
  - name: nine requests pass at once, and twelve more are delayed
    steps:
      - { request: *page, times: 9, outcome: 200, expect: { verdict: allow, delay: none } }
      - { request: *page, outcome: 200, expect: { verdict: allow, delay: 100ms } }
      - { request: *page, times: 11, outcome: 200, expect: allow }
      - { request: *page, expect: { verdict: reject, rule: pace } }

  - name: a user may download two files at a time
    steps:
      - { request: *file, times: 2, id: downloads, expect: allow }
      - { request: *file, expect: { verdict: reject, rule: downloads } }
      - { finish: downloads, outcome: 200, usage: { bytes: 1G } }
      - { request: *file, expect: allow }

  - name: a paying user may download eight
    steps:
      - { request: { <<: *file, plan: paid }, times: 8, expect: allow }
      - { request: { <<: *file, plan: paid }, expect: { verdict: reject, rule: downloads-paid } }

  - name: the tokens that the application reports are counted
    steps:
      - { request: *chat, times: 2, outcome: 200, usage: { x-usage-tokens: 50k }, expect: allow }
      - { request: *chat, expect: { verdict: reject, rule: tokens } }
      - { wait: 1h }
      - { request: *chat, expect: allow }
