# This config puts a language model's API behind the external processor, which decides on each request, watches its
# response and settles it. It goes with examples/llm.yaml.
#
#   envoy -c envoy/llm.yaml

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
                # `trusted_proxies` then decides whom to believe.
                use_remote_address: true
                skip_xff_append: true
                # Tidegate resolves `..` in a path, so the model's server should get it resolved too.
                normalize_path: true
                # A model may be silent for minutes while it reasons.
                stream_idle_timeout: 1800s

                route_config:
                  # This header tells the model's server the address of Envoy's peer.
                  request_headers_to_add:
                    - header: { key: x-forwarded-for, value: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%" }
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      # Envoy holds a prompt while it arrives. Tidegate reads up to 32 MiB, and may add a few bytes.
                      request_body_buffer_limit: 34000000
                      routes:
                        - match: { prefix: / }
                          # By default Envoy cuts a response off after 15 s.
                          route: { cluster: app, timeout: 0s }

                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: { cluster_name: tidegate }
                        initial_metadata: [{ key: x-tidegate-domain, value: llm }]
                      # Tidegate needs exactly these modes.
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: BUFFERED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: STREAMED
                        response_trailer_mode: SEND
                      send_body_without_waiting_for_header_response: true
                      request_attributes: [source.address]
                      # A policy's `metadata` attributes can read only the namespaces listed here.
                      metadata_options: { forwarding_namespaces: { untyped: [envoy.filters.http.jwt_authn] } }
                      # A policy's `bandwidth` needs a header that starts with x-envoy.
                      mutation_rules: { allow_envoy: true }
                      # Keep the timeout longer than Tidegate's --max-hold.
                      message_timeout: 35s
                      # If Tidegate does not answer, a request gets the status below, since nothing would limit the
                      # bill, and a response that has begun is cut off. Use true to let both go on.
                      failure_mode_allow: false
                      status_on_error: { code: ServiceUnavailable }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    # A model's server on another host needs a `transport_socket` with TLS that verifies its certificate.
    - name: app
      # Envoy's default of 1,024 at once would refuse further streams.
      circuit_breakers:
        thresholds: [{ max_connections: 100000, max_requests: 100000, max_pending_requests: 100000 }]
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
          explicit_http_config:
            # Keepalive pings fail the calls to a frozen instance long before the message timeout does.
            http2_protocol_options: { connection_keepalive: { interval: 2s, timeout: 5s } }
      # Health checks stop new calls to an instance that is shutting down or gone within a second.
      health_checks:
        - { grpc_health_check: {}, interval: 1s, no_traffic_interval: 1s, timeout: 3s, unhealthy_threshold: 1, healthy_threshold: 1 }
      # Each open request is one call.
      circuit_breakers:
        thresholds: [{ max_requests: 100000, max_pending_requests: 100000 }]
      load_assignment:
        cluster_name: tidegate
        endpoints:
          - lb_endpoints: # Add a line for each instance.
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 8081 } } }
