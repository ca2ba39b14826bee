apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidegate
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: tidegate }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tidegate, tidegate/store-client: "true" }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "6070"
    spec:
      automountServiceAccountToken: false
      # Service links are off, because Kubernetes would turn the Service's name into TIDEGATE_* variables.
      enableServiceLinks: false
      # The grace period covers the shutdown delay, the longest hold (30 s) and the calls still in flight (5 s).
      terminationGracePeriodSeconds: 50
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: tidegate }
      containers:
        - name: tidegate
          image: tidegate
          env:
            - { name: TIDEGATE_STORE, value: "redis://redis:6379" }
            # Istio's extension provider names no domain, so Tidegate needs a default.
            - { name: TIDEGATE_DEFAULT_DOMAIN, value: edge }
            # With no CPU limit, Tidegate would start a worker for each of the node's cores.
            - { name: TIDEGATE_WORKERS, value: "2" }
            # The delay gives every proxy time to learn that the pod is being removed.
            - { name: TIDEGATE_SHUTDOWN_DELAY, value: 10s }
            - { name: TIDEGATE_LOG_FORMAT, value: json }
            # The pod does not start until this secret exists. Generate its value with `openssl rand -hex 32`.
            - name: TIDEGATE_SECRET
              valueFrom: { secretKeyRef: { name: tidegate, key: secret } }
            # Set the previous secret only while the secret is being rotated.
            - name: TIDEGATE_PREVIOUS_SECRET
              valueFrom: { secretKeyRef: { name: tidegate, key: previous-secret, optional: true } }
            # Without a token, the console and the admin API answer only on loopback, as through `kubectl
            # port-forward`.
            - name: TIDEGATE_ADMIN_TOKEN
              valueFrom: { secretKeyRef: { name: tidegate, key: admin-token, optional: true } }
            # This token only reads, as a billing job or a support team needs to.
            - name: TIDEGATE_ADMIN_READ_TOKEN
              valueFrom: { secretKeyRef: { name: tidegate, key: admin-read-token, optional: true } }
            - name: TIDEGATE_STORE_PASSWORD
              valueFrom: { secretKeyRef: { name: tidegate, key: store-password } }
          ports:
            - { name: grpc, containerPort: 8081 }
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 6070 }
          # No probe depends on Redis, so a Redis outage restarts no pod and takes none out of service.
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 5
          # There is no CPU limit, because throttling would delay every request that waits for a decision.
          resources:
            requests: { cpu: 500m, memory: 128Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            # The whole folder is mounted, because Kubernetes never updates a file that is mounted with subPath.
            - { name: policies, mountPath: /etc/tidegate, readOnly: true }
      volumes:
        - name: policies
          configMap: { name: tidegate-policies }
