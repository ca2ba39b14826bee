# These cases test the UDP policy; docs/testing.md explains them.
#
#   tidegate test examples/udp.cases.yaml
policy: udp.yaml

x-client: &client { ip: 192.0.2.1 }

cases:
  - name: an address may keep fifty sessions open
    steps:
      - { request: *client, id: first, expect: allow }
      - { request: *client, times: 29, expect: allow }
      - { wait: 5s }
      - { request: *client, times: 20, expect: allow }
      - { request: *client, expect: { verdict: reject, rule: client } }
      - { finish: first, outcome: 200 }
      - { request: *client, expect: allow }

  - name: forged addresses get at most 2,000 sessions
    steps:
      - { request: { ip: "2001:db8:1:{n}::1" }, times: 1000, expect: allow }
      - { wait: 5s }
      - { request: { ip: "2001:db8:2:{n}::1" }, times: 1000, expect: allow }
      - { wait: 5s }
      - { request: *client, expect: { verdict: reject, rule: backend } }
