# These cases test the TCP policy; docs/testing.md explains them.
#
#   tidegate test examples/tcp.cases.yaml
policy: tcp.yaml

x-client: &client { ip: 192.0.2.1 }

cases:
  - name: an address may keep ten connections open
    steps:
      - { request: *client, id: first, expect: allow }
      - { request: *client, times: 9, expect: allow }
      - { request: *client, expect: { verdict: reject, rule: client } }
      - { finish: first, outcome: 200 }
      - { request: *client, expect: allow }

  - name: an address may transfer 50 GB a day
    steps:
      - { request: *client, outcome: 200, usage: { bytes_sent: 40G, bytes_received: 10G }, expect: allow }
      - { request: *client, expect: { verdict: reject, rule: client, retry_after: 12h } }
      - { wait: 12h }
      - { request: *client, expect: allow }

  - name: the backend gets at most 500 connections
    steps:
      - { request: { ip: "2001:db8:{n}::1" }, times: 500, expect: allow }
      - { request: *client, expect: { verdict: reject, rule: backend } }
