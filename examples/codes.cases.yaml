# These cases test the one-time code policy; docs/testing.md explains them.
#
#   tidegate test examples/codes.cases.yaml
policy: codes.yaml

x-send: &send { operation: send, phone: "13800138000", ip: 192.0.2.1 }
x-many: &many { operation: send, phone: "139{nnnn}0000", ip: "203.0.113.{n}" }

cases:
  - name: a number gets one code a minute
    steps:
      - { request: *send, expect: allow }
      - { request: *send, expect: { verdict: reject, rule: interval, retry_after: 60s } }
      - { request: { <<: *send, operation: verify }, outcome: verified, expect: allow }
      - { wait: 1m }
      - { request: *send, expect: allow }

  - name: other countries and landlines are refused
    steps:
      - { request: { <<: *send, phone: "+447400123456" }, expect: { rule: country, status: 403 } }
      - { request: { <<: *send, phone: "+861012345678" }, expect: { rule: type, status: 403 } }

  - name: after 20 codes that nobody enters, each needs a captcha
    steps:
      - { request: *many, times: 20, expect: allow }
      - { request: *send, expect: { verdict: challenge, rule: pumping } }
      - { request: *send, captcha: solved, expect: allow }

  - name: codes that are entered earn room for more
    steps:
      - { request: *many, times: 100, outcome: verified, expect: allow }

  - name: even with captchas, one foreign country cannot spend more than 100 a day
    steps:
      - { request: { <<: *many, phone: "+659{nnn}0000" }, times: 166, captcha: solved, expect: allow }
      - { request: { <<: *send, phone: "+6581234567" }, captcha: solved, expect: { verdict: reject, rule: abroad } }
      - { request: *send, expect: allow }
