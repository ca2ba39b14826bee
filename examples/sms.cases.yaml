# These cases test the SMS policy; docs/testing.md explains them.
#
#   tidegate test examples/sms.cases.yaml
policy: sms.yaml

x-send: &send { method: POST, path: /sms/send, body: { phone: "13800138000" }, ip: 192.0.2.1 }

cases:
  - name: a number gets one message a minute, however it is written
    steps:
      - { request: *send, outcome: 200, expect: allow }
      - request: { method: GET, path: /sms/send, query: { phone: +86 138 0013 8000 }, ip: 192.0.2.2 }
        expect: { verdict: reject, rule: sms-phone, retry_after: 60s }
      - { wait: 1m }
      - { request: *send, expect: allow }

  - name: other countries, landlines and requests with no number are refused
    steps:
      - { request: { <<: *send, body: { phone: "+447400123456" } }, expect: { rule: sms-country, status: 403 } }
      - { request: { <<: *send, body: { phone: "+861012345678" } }, expect: { rule: sms-type, status: 403 } }
      - { request: { <<: *send, body: {} }, expect: invalid }

  - name: an address needs a captcha for its sixth number
    steps:
      - { request: { <<: *send, body: { phone: "139001390{nn}" } }, times: 5, outcome: 200, expect: allow }
      - { request: *send, expect: { verdict: challenge, rule: sms-source } }
      - { request: *send, captcha: failed, expect: challenge }
      - { request: *send, captcha: solved, expect: allow }

  - name: a bot with new addresses and numbers spends 50 a day, and then needs a captcha for each message
    steps:
      - request: { <<: *send, body: { phone: "+6591{nn}0000" }, ip: "203.0.113.{n}" }
        times: 83
        outcome: 200
        expect: allow
      - { request: &abroad { <<: *send, body: { phone: "+6581234567" } }, expect: { verdict: challenge, rule: sms-captcha } }
      - { request: *abroad, captcha: solved, expect: allow }

  - name: even with captchas, one foreign country cannot spend more than 100 a day
    steps:
      - request: { <<: *send, body: { phone: "+659{nnn}0000" }, ip: "203.0.113.{n}" }
        times: 166
        captcha: solved
        outcome: 200
        expect: allow
      - { request: *abroad, captcha: solved, expect: { verdict: reject, rule: sms-abroad } }
      - { request: *send, captcha: solved, expect: allow }

  - name: the rule against pumping only watches codes that nobody enters
    steps:
      - request: &many { <<: *send, body: { phone: "139001390{nn}" }, ip: "203.0.113.{n}" }
        times: 20
        outcome: 200
        expect: { shadow: [] }
      - { request: *send, expect: { verdict: allow, shadow: [sms-pumping] } }

  - name: codes that are entered do not look like pumping
    steps:
      - { request: *many, times: 50, outcome: verified, expect: { verdict: allow, shadow: [] } }
