# These cases test the API policy; docs/testing.md explains them.
#
#   tidegate test examples/api.cases.yaml
policy: api.yaml

x-call: &call { method: GET, path: /api/orders, headers: { authorization: Bearer key-1 }, ip: 192.0.2.1 }

cases:
  - name: a key may send a burst, and then ten requests a second
    steps:
      - { request: *call, times: 21, outcome: 200, expect: allow }
      - { request: *call, expect: { verdict: reject, rule: api } }
      - { request: { <<: *call, headers: { authorization: Bearer key-2 } }, expect: allow }
      - { wait: 1s }
      - { request: *call, times: 10, outcome: 200, expect: allow }
      - { request: *call, expect: reject }

  - name: health checks and preflights do not use a key's quota
    steps:
      - { request: { <<: *call, path: /api/health }, times: 50, outcome: 200, expect: allow }
      - { request: { method: OPTIONS, path: /api/orders, ip: 192.0.2.1 }, times: 50, outcome: 204, expect: allow }
      - { request: *call, times: 21, outcome: 200, expect: allow }

  - name: an address that guesses keys is refused
    steps:
      - { request: { <<: *call, headers: { authorization: "Bearer guess-{n}" } }, times: 50, outcome: 401, expect: allow }
      - { request: *call, expect: { verdict: reject, rule: api-guessing } }
      - { wait: 10m }
      - { request: *call, expect: allow }

  - name: an address may use many real keys
    steps:
      - { request: { <<: *call, headers: { authorization: "Bearer key-{n}" } }, times: 100, outcome: 200, expect: allow }
