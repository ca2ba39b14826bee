# A password login: POST /login, with the account in `username`.
# It goes with envoy/login.yaml and nginx/login.conf; docs/abuse.md explains the choices.
#
#   tidegate serve --config examples/login.yaml
#
# The application must answer a failed login with something other than 2xx. If it answers 200 with
# an error page, every wrong password would clear the count.
domain: login

# Behind a load balancer, name its network. Otherwise all clients count as its one address.
# client_ip:
#   trusted_proxies: [10.0.0.0/8]

attributes:
  login: { body: username, query: username, type: email }

x-logins: &logins { method: POST, path: /login }

rules:
  # By account and address together, so that a stranger cannot lock the owner out.
  - name: login
    when: *logins
    key: [login, ip]
    if_missing: refuse
    limits:
      - { sliding: 5/15m, action: ban, for: [30m, 24h, forever], reset_on: 2xx }

  # One address that fails on many accounts. One on which it never fails does not count.
  - name: login-source
    when: *logins
    key: [ip]
    limits:
      - { distinct: 50/hour, of: login, refund_on: 2xx }

  # One account that fails from many addresses. Refusing would lock its owner out, so the
  # application is told, and can ask for a second factor.
  - name: login-target
    when: *logins
    key: [login]
    limits:
      - { sliding: 20/hour, action: tag, refund_on: 2xx }
