# Traefik asks Tidegate through forwardAuth. This file is Traefik's static configuration, and dynamic.yaml has the routes.
#
#   traefik --configFile=traefik/traefik.yaml

global:
  checkNewVersion: false
  sendAnonymousUsage: false

entryPoints:
  web:
    address: 127.0.0.1:10000 # Drop the IP address to serve other hosts.
    # Behind a load balancer, list it here and in the policy's `client_ip.trusted_proxies`.
    forwardedHeaders:
      trustedIPs: []

providers:
  file:
    filename: traefik/dynamic.yaml
