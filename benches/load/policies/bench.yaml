# The one-limit workload sends only `user`, so the other rules are skipped. No limit is reached.
domain: bench
attributes:
  user: { header: x-user-id }
rules:
  - { name: user, key: [user], limits: [{ fixed: 1G/hour }] }
  - { name: address, key: [ip], limits: [{ fixed: 1G/hour }] }
  - { name: route, key: [route], limits: [{ fixed: 1G/hour }] }
