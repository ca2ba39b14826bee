# This config puts an API with plans behind ext_authz. It goes with examples/plans.yaml. Name your issuer of tokens
# below first: a request without a valid token gets 401.
#
#   envoy -c envoy/plans.yaml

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
                # Only Tidegate may give a request tags, a ticket or a bandwidth, and only a token may name a customer.
                early_header_mutation_extensions:
                  - name: envoy.http.early_header_mutation.header_mutation
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                      mutations:
                        - remove: x-customer
                        - remove: x-tidegate-tags
                        - remove: x-tidegate-ticket
                        - remove: x-envoy-fault-throughput-response
                        - remove: x-envoy-fault-throughput-response-percentage
                        # This header identifies the request in the access log if its client hangs up before the
                        # ticket arrives.
                        - append:
                            header: { key: x-tidegate-reference, value: "%UNIQUE_ID%" }
                            append_action: OVERWRITE_IF_EXISTS_OR_ADD

                # The access log reports the outcomes of requests that got a ticket. A running request is also
                # logged every ten seconds, which renews its concurrency slots.
                access_log_options: { access_log_flush_interval: 10s }
                access_log:
                  - name: envoy.access_loggers.http_grpc
                    filter:
                      or_filter:
                        filters:
                          - metadata_filter:
                              matcher: { filter: envoy.filters.http.ext_authz, path: [{ key: ticket }], value: { present_match: true } }
                              match_if_key_not_found: false
                          # These flags mean that the client hung up or broke the protocol.
                          - response_flag_filter: { flags: [DC, DR, DPE] }
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.grpc.v3.HttpGrpcAccessLogConfig
                      additional_request_headers_to_log: [x-tidegate-reference]
                      # Each header listed here reports a usage, which a policy can name in `cost: { reported: … }`.
                      additional_response_headers_to_log: [x-usage-tokens]
                      common_config:
                        log_name: tidegate
                        transport_api_version: V3
                        grpc_service: { envoy_grpc: { cluster_name: tidegate } }
                        # With no buffer, Envoy sends each log entry at once instead of up to a second later.
                        buffer_size_bytes: 0

                route_config:
                  # This header tells the application the address of Envoy's peer.
                  request_headers_to_add:
                    - header: { key: x-forwarded-for, value: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%" }
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes:
                        - match: { prefix: / }
                          # By default Envoy cuts a response off after 15 s, even one that a bandwidth limit has
                          # slowed.
                          route: { cluster: app, timeout: 0s }
                      typed_per_filter_config:
                        envoy.filters.http.ext_authz:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthzPerRoute
                          check_settings:
                            # Any further entry here supplies the policy's attribute of the same name.
                            context_extensions: { domain: plans }

                http_filters:
                  # The token's `sub` names the customer. Its claims `plan` and `renews` are optional.
                  - name: envoy.filters.http.jwt_authn
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
                      providers:
                        issuer:
                          issuer: https://issuer.example.com
                          audiences: [https://api.example.com]
                          remote_jwks:
                            http_uri: { uri: "http://127.0.0.1:9001/.well-known/jwks.json", cluster: issuer, timeout: 3s }
                          forward: true
                          payload_in_metadata: claims
                          claim_to_headers: [{ header_name: x-customer, claim_name: sub }]
                      rules: [{ match: { prefix: / }, requires: { provider_name: issuer } }]
                  - name: envoy.filters.http.ext_authz
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      transport_api_version: V3
                      grpc_service:
                        envoy_grpc: { cluster_name: tidegate }
                        # Keep the timeout longer than Tidegate's --max-hold. Tidegate refuses a request whose delay
                        # would not fit in the timeout.
                        timeout: 35s
                      # Raw headers keep repeated values apart and their bytes unchanged. If Envoy joined them with
                      # commas, a header sent twice would be a new value with a new counter.
                      encode_raw_headers: true
                      # A policy's `metadata` attributes can read only the namespaces listed here.
                      metadata_context_namespaces: [envoy.filters.http.jwt_authn]
                      # If Tidegate does not answer, the request gets the status below, since it could not be billed.
                      # Use true to allow it.
                      failure_mode_allow: false
                      status_on_error: { code: ServiceUnavailable }
                  # The fault filter applies a policy's `bandwidth`, which Tidegate puts in a header. It injects no
                  # faults.
                  - name: envoy.filters.http.fault
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.fault.v3.HTTPFault
                      response_rate_limit: { header_limit: {}, percentage: { numerator: 100 } }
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

    # An issuer on another host needs a `transport_socket` with TLS that verifies its certificate.
    - name: issuer
      load_assignment:
        cluster_name: issuer
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 9001 } } }

    - name: tidegate
      connect_timeout: 0.25s
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            # Keepalive pings fail the calls to a frozen instance long before the call timeout does.
            http2_protocol_options: { connection_keepalive: { interval: 2s, timeout: 5s } }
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
