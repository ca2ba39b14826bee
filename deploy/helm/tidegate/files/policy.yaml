domain: edge
headers: ietf

# Behind a load balancer, name its network. Otherwise all clients count as its one address.
# client_ip:
#   trusted_proxies: [10.0.0.0/8]

rules:
  - name: address
    key: [ip]
    limits:
      - { rate: 50/s, burst: 100 }
