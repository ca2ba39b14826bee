domain: bench
attributes:
  user: { header: x-user-id }
rules:
  - { name: user, key: [user], limits: [{ fixed: 1G/hour }] }
