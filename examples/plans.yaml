# This policy gives each customer of an API the quota of their plan, and charges reports to prepaid credit. It goes
# with envoy/plans.yaml and nginx/plans.conf; docs/plans.md explains the choices.
#
#   tidegate serve --config examples/plans.yaml --store redis://127.0.0.1:6379
#
# Without --store, a restart forgets all usage, overrides and credit.
domain: plans
headers: ietf

# The client must not be able to choose any of these. Envoy takes them from a verified token, NGINX from its table of
# API keys, and an application names them in its call.
attributes:
  customer: { header: x-customer }
  plan: { metadata: envoy.filters.http.jwt_authn/claims/plan }
  renews: { metadata: envoy.filters.http.jwt_authn/claims/renews } # a day of the month, or a date

rules:
  - name: quota
    key: [customer]
    if_missing: refuse
    limits:
      - fixed: { by: plan, values: { free: 1000, pro: 1M, enterprise: unlimited }, default: 1000, per: month }
        starts: { from: renews }
        refund_on: 5xx
        alert_at: [80%]
        retain: 90d
      - rate: { by: plan, values: { free: 5, pro: 100, enterprise: 1000 }, default: 5, per: second }
        burst: { by: plan, values: { free: 10, pro: 200, enterprise: 2000 }, default: 10 }

  # Top up with: tidegate credit plans prepaid customer=acme --add 100 --id ORDER
  - name: prepaid
    when: { path: [/api/reports, /api/reports/*] }
    key: [customer]
    limits: [{ balance: 0, cost: 0.25, refund_on: 5xx }]

# Alerts go to the log. To get them in a chat too:
# alerts: { webhook_env: ALERT_WEBHOOK }
