domain: three
attributes:
  user: {}
rules:
  - { name: user, key: [user], limits: [{ fixed: 1G/hour }] }
  - { name: address, key: [ip], limits: [{ fixed: 1G/hour }] }
  - { name: route, key: [route], limits: [{ fixed: 1G/hour }] }
