# Sends and verifies login codes; docs/codes.md explains it. As it stands, codes go to the log.
#
#   tidegate serve --config examples/codes.yaml
#
# On Redis it also needs TIDEGATE_SECRET, which `openssl rand -hex 32` makes.
domain: codes
timezone: Asia/Shanghai

attributes:
  phone: { type: phone, region: CN }

providers:
  trial: { type: log }
  # aliyun: { type: aliyun, key_id_env: ALIYUN_KEY_ID, secret_env: ALIYUN_SECRET, sign_name: 潮门, template: SMS_1, rate: 200/s }
  # backup: { type: webhook, url: https://example.com/sms }

codes:
  login:
    to: phone
    text: { CN: "您的验证码是 {code}", default: "Your code is {code}" }
    providers: [trial]

rules:
  - name: interval
    when: { operation: send }
    key: [phone]
    message: Try again in {retry_after} seconds.
    limits:
      - { sliding: 1/60s }
      - { fixed: 10/day }

  - name: source
    key: [ip, operation]
    limits:
      - { sliding: 30/hour }

  # Pumping never enters its codes. Honest users do, and so take no room here.
  - name: unverified
    when: { operation: send }
    key: [phone.prefix]
    limits:
      - { sliding: 20/hour, refund_on: [verified, undelivered] }

  # Each call that a provider may have billed is charged, repeats included, and is not refunded.
  - name: spend
    when: { operation: send }
    limits:
      - budget: 500/day
        cost: { by: phone.country, prices: { CN: 0.045 }, default: 0.60 }
        refund_on: undelivered
