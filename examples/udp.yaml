# This policy limits a UDP service, such as a game server or a VPN. Each session counts as one request. It goes with
# nginx/udp.conf; docs/traffic.md explains the limits.
#
#   tidegate serve --config examples/udp.yaml
domain: udp

rules:
  # A sender can forge its address. So this rule has no ban and no daily quota, which would let it lock others out.
  - name: client
    key: [ip]
    limits:
      - { rate: 20/s, burst: 40 }
      # NGINX cannot report that a session is still open, so `expire_after` must outlast the longest session.
      - { concurrent: 50, expire_after: 1h }
      # NGINX drops what a client sends too fast. An upload rate of 2M or more lets bursts of ordinary datagrams pass.
      - { bandwidth: { download: 10M, upload: 2M } }

  # This rule has no key, so it holds against forged addresses too.
  - name: backend
    limits:
      - { rate: 500/s, burst: 1000 }
      - { concurrent: 2000, expire_after: 1h }
