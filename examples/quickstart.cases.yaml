# These cases test the quickstart policy; docs/testing.md explains them.
#
#   tidegate test examples/quickstart.cases.yaml
policy: quickstart.yaml

cases:
  - name: a user gets five requests a minute, from any address
    steps:
      - { request: { path: /, headers: { x-user-id: ada }, ip: "192.0.2.{n}" }, times: 5, expect: allow }
      - { request: { path: /, user: ada, ip: 192.0.2.9 }, expect: { verdict: reject, rule: client, retry_after: 60s } }
      - { request: { path: /, user: bob, ip: 192.0.2.9 }, expect: allow }
      - { wait: 1m }
      - { request: { path: /, user: ada, ip: 192.0.2.9 }, expect: allow }

  - name: without a user, the address is counted
    steps:
      - { request: { path: /, ip: 192.0.2.1 }, times: 5, expect: allow }
      - { request: { path: /, ip: 192.0.2.1 }, expect: { verdict: reject, rule: client } }
      - { request: { path: /health, ip: 192.0.2.1 }, expect: allow }

  - name: inventing users does not get around the limit on an address
    steps:
      - { request: { path: /, user: "user{n}", ip: 192.0.2.1 }, times: 101, expect: allow }
      - { request: { path: /, user: another, ip: 192.0.2.1 }, expect: { verdict: reject, rule: address } }
