# Each test counts under a user of its own. CAPTCHA_URL becomes the mock provider's address.
domain: site
headers: ietf
attributes: { user: {} }
challenge: { provider: turnstile, secret_env: CAPTCHA_SECRET, verify_url: CAPTCHA_URL, redirect: "https://example.com/captcha" }

x-outcome: &outcome { when: { path: "*/outcome*" }, key: [user] }
x-usage: &usage { when: { path: "*/usage" }, key: [user] }

rules:
  - { name: limited, when: { path: "*/limited" }, key: [user], message: Slow <down>., limits: [{ sliding: 2/hour }] }
  - { name: many, when: { path: /many }, key: [user], limits: [{ sliding: 100/hour }] }
  - { name: rooted, when: { path: /root/middleware/rooted }, key: [user], limits: [{ sliding: 1/hour }] }
  - { name: address, when: { path: "*/address" }, key: [user, ip], limits: [{ sliding: 1/hour }] }
  - { name: tagged, when: { path: "*/tagged" }, key: [user], limits: [{ sliding: 1/hour, action: tag }] }
  - { name: paced, when: { path: "*/paced" }, key: [user], limits: [{ concurrent: 1, burst: 1, delay: 300ms }] }
  - { name: captcha, when: { path: "*/captcha" }, limits: [{ fixed: 0/day, action: challenge, pass: 0s }] }
  - name: own-body
    when: { path: "*/own-body" }
    status: 402
    refusal_body: { content_type: text/plain, template: "请 pay: {status}" }
    limits: [{ fixed: 0/day }]

  # The rules that have given their charge back show which outcome was reported.
  - { <<: *outcome, name: slot, limits: [{ concurrent: 1 }] }
  - { <<: *outcome, name: is-2xx, limits: [{ sliding: 9/hour, refund_on: 2xx }] }
  - { <<: *outcome, name: is-404, limits: [{ sliding: 9/hour, refund_on: 404 }] }
  - { <<: *outcome, name: is-499, limits: [{ sliding: 9/hour, refund_on: 499 }] }
  - { <<: *outcome, name: is-5xx, limits: [{ sliding: 9/hour, refund_on: 5xx }] }
  - { <<: *outcome, name: is-failure, limits: [{ sliding: 9/hour, refund_on: failure }] }

  - { <<: *usage, name: tokens, limits: [{ sliding: 9000/hour, cost: { reported: tokens, estimate: 1000 } }] }
  - { <<: *usage, name: header, limits: [{ sliding: 9000/hour, cost: { reported: x-usage-tokens, estimate: 1000 } }] }
  - { <<: *usage, name: sent, limits: [{ sliding: 9000/hour, cost: { reported: bytes_sent, estimate: 1000 } }] }
