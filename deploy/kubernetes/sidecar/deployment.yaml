apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: shop }
  template:
    metadata:
      labels: { app.kubernetes.io/name: shop, tidegate/store-client: "true" }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "6070"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      # Sidecars start in this order and stop in the reverse, so Envoy never serves without Tidegate.
      initContainers:
        - name: tidegate
          image: tidegate
          restartPolicy: Always
          # The gRPC and HTTP ports keep their default, loopback.
          args: [serve, --config=/etc/tidegate, "--admin=[::]:6070"]
          env:
            - { name: TIDEGATE_STORE, value: "redis://redis:6379" }
            - { name: TIDEGATE_WORKERS, value: "1" }
            # Tidegate needs no shutdown delay, because Envoy, its only caller, stops first.
            - { name: TIDEGATE_SHUTDOWN_DELAY, value: 0s }
            - { name: TIDEGATE_LOG_FORMAT, value: json }
            # The pod does not start until this secret exists. Generate its value with `openssl rand -hex 32`.
            - name: TIDEGATE_SECRET
              valueFrom: { secretKeyRef: { name: tidegate, key: secret } }
            # Set the previous secret only while the secret is being rotated.
            - name: TIDEGATE_PREVIOUS_SECRET
              valueFrom: { secretKeyRef: { name: tidegate, key: previous-secret, optional: true } }
            # The admin token is required here, since the application shares Tidegate's loopback interface.
            - name: TIDEGATE_ADMIN_TOKEN
              valueFrom: { secretKeyRef: { name: tidegate, key: admin-token } }
            # This token only reads, as a billing job or a support team needs to.
            - name: TIDEGATE_ADMIN_READ_TOKEN
              valueFrom: { secretKeyRef: { name: tidegate, key: admin-read-token, optional: true } }
            - name: TIDEGATE_STORE_PASSWORD
              valueFrom: { secretKeyRef: { name: tidegate, key: store-password } }
          ports: [{ name: admin, containerPort: 6070 }]
          startupProbe:
            httpGet: { path: /readyz, port: 6070 }
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: 6070 }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 512Mi }
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts: [{ name: policies, mountPath: /etc/tidegate, readOnly: true }]

        - name: envoy
          image: envoyproxy/envoy:distroless-v1.40.2
          restartPolicy: Always
          args: [--config-path, /etc/envoy/envoy.yaml, --concurrency, "2", --disable-hot-restart]
          ports: [{ name: http, containerPort: 10000 }]
          startupProbe:
            tcpSocket: { port: 10000 }
            periodSeconds: 1
            failureThreshold: 60
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 256Mi }
          securityContext: *restricted
          volumeMounts: [{ name: envoy, mountPath: /etc/envoy, readOnly: true }]

      containers:
        # Put your application here, on 127.0.0.1:9000.
        - name: app
          image: hashicorp/http-echo:1.0
          args: ["-listen=127.0.0.1:9000", -text=Hello]
          # The probe goes through Envoy, so that it checks both Envoy and the application.
          readinessProbe:
            httpGet: { path: /health, port: 10001 }
            periodSeconds: 2
          lifecycle:
            # The sleep gives callers time to learn that the pod is being removed.
            preStop: { sleep: { seconds: 10 } }
          resources:
            requests: { cpu: 10m, memory: 16Mi }
            limits: { memory: 64Mi }
          securityContext: *restricted

      volumes:
        - name: policies
          configMap: { name: tidegate-policies }
        - name: envoy
          configMap: { name: envoy }
