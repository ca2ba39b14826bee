# These cases test the login policy; docs/testing.md explains them.
#
#   tidegate test examples/login.cases.yaml
policy: login.yaml

x-ada: &ada { method: POST, path: /login, login: ada, ip: 192.0.2.1 }

cases:
  - name: an address gets 10 guesses at an account in 15 minutes
    steps:
      - { request: *ada, times: 10, outcome: failure, expect: allow }
      - { request: *ada, expect: { verdict: reject, rule: login-attempts, retry_after: 15m } }
      - { wait: 15m }
      - { request: *ada, expect: allow }

  - name: the account is read from the form, in any letter case
    steps:
      - { request: *ada, times: 10, outcome: failure }
      - { request: { method: POST, path: /login, body: "username=ADA&password=guess", ip: 192.0.2.1 }, expect: reject }

  - name: a stranger cannot lock the owner out
    steps:
      - { request: { <<: *ada, ip: 203.0.113.9 }, times: 40, outcome: failure }
      - { request: *ada, expect: allow }

  - name: correct passwords are not counted
    steps:
      - { request: *ada, times: 40, outcome: success, expect: allow }

  - name: an address may try 100 accounts in an hour
    steps:
      - { request: { <<: *ada, login: "user{n}" }, times: 100, outcome: failure, expect: allow }
      - { request: *ada, expect: { verdict: reject, rule: login-source } }

  - name: an account that many addresses try is tagged, and not refused
    steps:
      - { request: { <<: *ada, ip: "203.0.113.{n}" }, times: 20, outcome: failure, expect: { tags: [] } }
      - { request: *ada, expect: { verdict: allow, tags: [login-target] } }
