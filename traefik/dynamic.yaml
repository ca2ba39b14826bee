# For your own Traefik, copy the middlewares, and put `tidegate` or `tidegate-with-body` first in each router's list.
# If Tidegate does not answer, Traefik refuses the request with 500.

http:
  routers:
    app:
      rule: PathPrefix(`/`)
      middlewares: [tidegate]
      service: app

    # This router is for the paths whose rules read the body. It must match every spelling that the application
    # accepts, so it looks for these segments anywhere in the path. Remove it if no rule reads the body.
    app-with-body:
      rule: PathRegexp(`(?i)([/\\]|%2f|%5c)(sms|login)([^a-z0-9_-]|$)`)
      priority: 100
      middlewares: [tidegate-with-body]
      service: app

  services:
    app:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:9000

  middlewares:
    tidegate:
      chain:
        middlewares: [tidegate-headers, tidegate-ask]

    tidegate-with-body:
      chain:
        middlewares: [tidegate-headers, tidegate-ask-with-body]

    # A trusted load balancer passes on a client's own copies of these request headers, and forwardAuth would believe
    # them. Once they are removed, it sets them from the request itself.
    tidegate-headers:
      headers:
        customRequestHeaders:
          X-Forwarded-Method: ""
          X-Forwarded-Uri: ""
          X-Forwarded-Host: ""
        customResponseHeaders:
          X-Tidegate-Outcome: ""

    tidegate-ask:
      forwardAuth: &ask
        # The path's last segment is the policy's domain.
        address: http://127.0.0.1:8080/v1/forward-auth/quickstart
        # This keeps the X-Forwarded-For of a trusted load balancer. It is safe only after `tidegate-headers`.
        trustForwardHeader: true
        # The application gets Tidegate's tags and ticket, and never a client's. Some servers read `_` as `-`.
        authResponseHeadersRegex: (?i)^X[-_]Tidegate[-_]
        # Without this, a relative challenge page would be looked for at Tidegate's address.
        preserveLocationHeader: true
        # Tidegate bounds its own responses, and Traefik would allocate any limit in full for each request.
        maxResponseBodySize: -1

    tidegate-ask-with-body:
      forwardAuth:
        <<: *ask
        forwardBody: true
        # Tidegate reads at most 1 MiB. Traefik refuses a larger body with 401.
        maxBodySize: 1048576
