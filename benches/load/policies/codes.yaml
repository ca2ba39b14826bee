# Each number sends once, and passes an interval, a daily cap and a budget that awaits its outcome.
domain: bench
attributes:
  phone: { type: phone, region: CN }
providers:
  mock: { type: webhook, url: 'https://example.com' }
codes:
  login: { to: phone, text: "Your code is {code}", providers: [mock] }
rules:
  - { name: interval, key: [phone], limits: [{ sliding: 1/60s }] }
  - { name: cap, key: [phone], limits: [{ fixed: 10/day }] }
  - { name: spend, when: { operation: send }, limits: [{ budget: 1G/day, cost: 0.045, refund_on: undelivered }] }
