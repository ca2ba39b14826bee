# The ingress gateway asks Tidegate through the rate-limit filter. Apply it with gateway.yaml.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: tidegate-ratelimit
  namespace: istio-system
spec:
  workloadSelector:
    labels: { istio: ingressgateway }
  priority: 10
  configPatches:
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter: { name: envoy.filters.http.router }
      patch:
        operation: INSERT_BEFORE
        value:
          name: envoy.filters.http.ratelimit
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
            domain: edge
            # The timeout must be longer than Tidegate's --max-hold.
            timeout: 35s
            # When Tidegate gives no answer: false fails open; true fails closed, with 500.
            failure_mode_deny: false
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc:
                  cluster_name: outbound|8081||tidegate.tidegate.svc.cluster.local
                  # The authority defaults to the cluster's name, whose `|` is not valid in an authority.
                  authority: tidegate.tidegate.svc.cluster.local

    # The rate-limit filter refuses with 429 whatever the policy says. This mapper restores a 402, which a `balance`
    # refuses with.
    - applyTo: NETWORK_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter: { name: envoy.filters.network.http_connection_manager }
      patch:
        operation: MERGE
        value:
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
            local_reply_config:
              mappers:
                - status_code: 402
                  filter:
                    metadata_filter:
                      match_if_key_not_found: false
                      matcher: { filter: envoy.filters.http.ratelimit, path: [{ key: status }], value: { string_match: { exact: "402" } } }

    - applyTo: VIRTUAL_HOST
      match: { context: GATEWAY }
      patch:
        operation: MERGE
        value:
          rate_limits:
            # For a `header` or `cookie` attribute, add an `extension` action as in envoy/ratelimit.yaml.
            - actions:
                - remote_address: {}
                - request_headers: { header_name: ":method", descriptor_key: method }
                - request_headers: { header_name: ":authority", descriptor_key: host, skip_if_absent: true }
                - request_headers: { header_name: ":path", descriptor_key: path, skip_if_absent: true }
                - request_headers: { header_name: accept, descriptor_key: header.accept, skip_if_absent: true }
                - request_headers: { header_name: x-forwarded-for, descriptor_key: header.x-forwarded-for, skip_if_absent: true }
                - request_headers: { header_name: x-request-id, descriptor_key: header.x-request-id, skip_if_absent: true }
                - request_headers: { header_name: x-tidegate-reference, descriptor_key: header.x-tidegate-reference, skip_if_absent: true }
