# These cases test the plans policy; docs/testing.md explains them.
#
#   tidegate test examples/plans.cases.yaml
policy: plans.yaml

x-call: &call { path: /api/orders, customer: acme, plan: pro, renews: 15 }
x-report: &report { <<: *call, path: /api/reports }

cases:
  - name: each plan has its own burst
    steps:
      - { request: { <<: *call, customer: tiny, plan: free }, times: 11, outcome: 200, expect: allow }
      - { request: { <<: *call, customer: tiny, plan: free }, expect: { verdict: reject, rule: quota } }
      - { request: *call, times: 201, outcome: 200, expect: allow }
      - { request: *call, expect: reject }

  - name: a used quota is renewed on the customer's own day
    start: 2029-01-10 12:00
    steps:
      # A customer who moves to the free plan keeps what it has used.
      - { request: { <<: *call, plan: enterprise, cost: 1000 }, outcome: 200, expect: allow }
      - { wait_until: 2029-01-14 23:59 }
      - { request: { <<: *call, plan: free }, expect: { verdict: reject, rule: quota, retry_after: 1m } }
      - { wait: 1m }
      - { request: { <<: *call, plan: free }, expect: allow }

  - name: reports are paid from credit, and a failed one is free
    steps:
      - { request: *report, expect: { verdict: reject, rule: prepaid } }
      - { credit: { customer: acme }, rule: prepaid, add: 1 }
      - { request: *report, times: 3, outcome: 500, expect: allow }
      - { request: *report, times: 4, outcome: 200, expect: allow }
      - { request: *report, expect: { verdict: reject, rule: prepaid } }
      - { request: *call, expect: allow }

  - name: a request must name its customer
    steps:
      - { request: { path: /api/orders }, expect: invalid }
