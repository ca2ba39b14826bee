# This config puts a public API behind the rate-limit filter, which reports outcomes with a second call when the
# stream ends. It goes with examples/api.yaml.
#
#   envoy -c envoy/api.yaml

static_resources:
  listeners:
    - name: public
      address:
        socket_address: { address: 127.0.0.1, port_value: 10000 } # Use 0.0.0.0 to serve other hosts.
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: public
                # Envoy reports the connection's real peer, and leaves X-Forwarded-For as it arrived. The policy's
                # `trusted_proxies` then decides whom to believe. Without `use_remote_address`, any client can
                # choose its own address.
                use_remote_address: true
                skip_xff_append: true
                # Tidegate resolves `..` in a path, so the application should get it resolved too.
                normalize_path: true
                # The rate-limit filter refuses with 429 whatever the policy says. This mapper restores a 402, which a
                # `balance` refuses with. Add a mapper for any other status that clients should get.
                local_reply_config:
                  mappers:
                    - status_code: 402
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: { filter: envoy.filters.http.ratelimit, path: [{ key: status }], value: { string_match: { exact: "402" } } }
                # Only Tidegate may give a request tags or a ticket, also when it gives no answer.
                early_header_mutation_extensions:
                  - name: envoy.http.early_header_mutation.header_mutation
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                      mutations: [{ remove: x-tidegate-tags }, { remove: x-tidegate-ticket }]

                route_config:
                  # This header tells the application the address of Envoy's peer.
                  request_headers_to_add:
                    - header: { key: x-forwarded-for, value: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%" }
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes:
                        - match: { prefix: / }
                          route: { cluster: app }
                      rate_limits:
                        # Envoy drops a whole descriptor when one of its headers is absent, unless
                        # told to skip just that entry.
                        - actions:
                            - remote_address: {}
                            - request_headers: { header_name: ":method", descriptor_key: method }
                            - request_headers: { header_name: ":authority", descriptor_key: host, skip_if_absent: true }
                            - request_headers: { header_name: ":path", descriptor_key: path, skip_if_absent: true }
                            # `header.NAME` passes a header for the policy to read. Add an action
                            # for each one that its attributes name. These send every value of a
                            # repeated header, where `request_headers` would send only the first.
                            - extension:
                                name: authorization
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                  descriptor_key: header.authorization
                                  text: "request.headers['authorization']"
                                  skip_if_error: true
                            - extension:
                                name: x-captcha-token
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                  descriptor_key: header.x-captcha-token
                                  text: "request.headers['x-captcha-token']"
                                  skip_if_error: true
                            - request_headers: { header_name: accept, descriptor_key: header.accept, skip_if_absent: true }
                            - request_headers: { header_name: x-forwarded-for, descriptor_key: header.x-forwarded-for, skip_if_absent: true }
                            - request_headers: { header_name: x-request-id, descriptor_key: header.x-request-id, skip_if_absent: true }
                        # This entry reports the outcome of a request that got a ticket, with a second call when the
                        # response ends.
                        - apply_on_stream_done: true
                          actions:
                            - metadata:
                                descriptor_key: tidegate.ticket
                                metadata_key: { key: envoy.filters.http.ratelimit, path: [{ key: ticket }] }
                            - extension:
                                name: status
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                  descriptor_key: tidegate.status
                                  # There is no status code if the client hung up, and a missing value would drop
                                  # the call.
                                  text: "has(response.code) ? response.code : 0"
                            - metadata:
                                descriptor_key: tidegate.outcome
                                metadata_key: { key: tidegate, path: [{ key: outcome }] }
                                skip_if_absent: true
                            # This entry reports a usage, which a policy can name in `cost: { reported: … }`.
                            - extension:
                                name: bytes
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                  descriptor_key: tidegate.usage.bytes
                                  text: "request.total_size + response.total_size"
                                  skip_if_error: true

                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: api
                      # The timeout is longer than Tidegate waits for Redis and a captcha provider together, so that
                      # the policy decides what happens when they are slow.
                      timeout: 3s
                      # When Tidegate gives no answer: false fails open; true fails closed, with 500.
                      failure_mode_deny: false
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service: { envoy_grpc: { cluster_name: tidegate } }
                  # This filter moves the application's X-Tidegate-Outcome header into metadata, so that Tidegate
                  # gets it and the client does not.
                  - name: envoy.filters.http.header_to_metadata
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config
                      response_rules:
                        - { header: x-tidegate-outcome, remove: true, on_header_present: { metadata_namespace: tidegate, key: outcome } }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: app
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 9000 } } }

    - name: tidegate
      connect_timeout: 0.25s
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http2_protocol_options: {} }
      # Health checks stop calls to an instance that is shutting down or gone within a second.
      health_checks:
        - { grpc_health_check: {}, interval: 1s, no_traffic_interval: 1s, timeout: 3s, unhealthy_threshold: 1, healthy_threshold: 1 }
      # A call past Envoy's default of 1,024 at once would be an error, and so could fail open.
      circuit_breakers:
        thresholds: [{ max_requests: 100000, max_pending_requests: 100000 }]
      load_assignment:
        cluster_name: tidegate
        endpoints:
          - lb_endpoints: # Add a line for each instance.
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 8081 } } }
