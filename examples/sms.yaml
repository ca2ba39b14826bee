# An endpoint that sends text messages: POST /sms/send, with the number in `phone`.
# It goes with envoy/sms.yaml and nginx/sms.conf; docs/abuse.md explains the choices.
#
#   TURNSTILE_SECRET=… tidegate serve --config examples/sms.yaml
#
# On Redis it also needs TIDEGATE_SECRET, which `openssl rand -hex 32` makes.
domain: sms
timezone: Asia/Shanghai

# Behind a load balancer, name its network. Otherwise all clients count as its one address.
# client_ip:
#   trusted_proxies: [10.0.0.0/8]

attributes:
  phone: { body: phone, query: phone, type: phone, region: CN }

challenge:
  provider: turnstile
  secret_env: TURNSTILE_SECRET

# Alerts are always logged. With this they are posted too.
# alerts:
#   webhook_env: ALERT_WEBHOOK

x-sends: &sends { method: POST, path: /sms/send }

rules:
  # Send only where you have customers: fraud goes to expensive countries.
  - name: sms-country
    when: *sends
    unless: { phone.country: [CN, HK, SG, US] }
    status: 403
    message: We cannot send to this country.
    limits:
      - { fixed: 0/day }

  # Nobody's phone is flooded, from however many addresses.
  - name: sms-phone
    when: *sends
    key: [phone]
    if_missing: refuse
    message: Try again in {retry_after} seconds.
    limits:
      - { sliding: 1/60s }
      - { fixed: 10/day }

  # Pumping walks through neighbouring numbers.
  - name: sms-prefix
    when: *sends
    key: [phone.prefix]
    limits:
      - { sliding: 100/hour, action: challenge }

  # An address may be a whole office, so the answers harden slowly and no ban is long.
  - name: sms-source
    when: *sends
    key: [ip]
    limits:
      - { distinct: 5/hour, of: phone, action: challenge }
      - { sliding: 10/hour, action: tag }
      - { sliding: 30/hour }
      - { sliding: 60/hour, action: ban, for: [10m, 1h, 24h] }

  # Whatever gets past the rest, the bill stops here.
  - name: sms-spend
    when: *sends
    limits:
      - budget: 500/day
        cost: { by: phone.country, prices: { CN: 0.045 }, default: 0.60 }
        alert_at: [50%, 80%]
        # The application answers 502 when its provider refuses. After a timeout or another
        # error the message may have been sent, so its cost stands.
        refund_on: [4xx, 502]
