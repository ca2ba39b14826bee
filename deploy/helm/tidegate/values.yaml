image:
  # Build and push the image, and name it here.
  repository: tidegate
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Set this to null if an autoscaler chooses the number.
replicas: 3

# The policy's text, as from `--set-file policy=policy.yaml`. The default is files/policy.yaml.
policy: ""
# More files for the policy's folder, by name: lists, or the policies of other domains. All must fit in 1 MiB.
files: {}
# The domain for ext_authz calls that name none. The default is the domain of `policy`.
defaultDomain: ""

# The name of a Secret of your own. Without one, `helm install` generates a Secret, but `helm template` and Argo CD
# do not. Its keys are `secret`, `store-password` for the chart's Redis, and optionally `previous-secret`, `admin-token`
# and `admin-read-token`.
existingSecret: ""

store:
  # The URL of your Redis, without its password. If this is empty, the chart runs the Redis below.
  url: ""
  # The Secret that holds your Redis's password, such as { name: redis, key: password }.
  passwordSecret: {}

# This Redis has no replica.
redis:
  image: redis:8-alpine
  # Keep this at half of the container's memory, which leaves room for the fork that rewrites Redis's log.
  maxmemory: 512mb
  resources:
    requests: { cpu: 250m, memory: 1Gi }
    limits: { memory: 1Gi }
  storage: 4Gi
  # The default is the cluster's default class.
  storageClassName: ""
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 999
    runAsGroup: 1000
    fsGroup: 1000
    seccompProfile: { type: RuntimeDefault }
  nodeSelector: {}
  tolerations: []

# Variables for Tidegate's flags, and those that the policy names. Each is a value, or a source such as
# { secretKeyRef: { name: twilio, key: token } }.
env:
  # With no CPU limit, Tidegate would start a worker for each of the node's cores.
  TIDEGATE_WORKERS: 2
  # The delay gives every proxy time to learn that the pod is being removed.
  TIDEGATE_SHUTDOWN_DELAY: 10s
  TIDEGATE_LOG_FORMAT: json
envFrom: []

# Opens port 8082 to everyone, for the receipts that SMS providers push.
receipts: false

networkPolicy:
  enabled: true
  # Tidegate trusts whatever these peers send, so list only proxies and applications.
  clients:
    - namespaceSelector:
        matchLabels: { tidegate/client: "true" }
  # These peers reach the metrics, the console and the admin API.
  admins:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
  # If there are rules here, Tidegate reaches only what they allow, DNS and the chart's Redis.
  egress: []

disruptionBudget:
  enabled: true
  maxUnavailable: 1

monitoring:
  # Creates a PodMonitor and a PrometheusRule. `auto` does so if the cluster has the Prometheus Operator.
  enabled: auto
  # The rules cover every release that a Prometheus scrapes, so turn them off in all releases but one.
  rules: true
  # The labels by which your Prometheus selects both, such as { release: kube-prometheus-stack }.
  labels: {}

# There is no CPU limit, because throttling would delay every request that waits for a decision.
resources:
  requests: { cpu: 500m, memory: 128Mi }
  limits: { memory: 1Gi }

# The grace period covers the shutdown delay, the longest hold (30 s) and the calls still in flight (5 s).
terminationGracePeriodSeconds: 50

# Use volumes for certificates, and for files that are too large for `files`. A policy names a file of a volume that
# is mounted at /etc/tidegate/data as data/NAME.
extraVolumes: []
extraVolumeMounts: []
initContainers: []
extraContainers: []

podAnnotations: {}
podLabels: {}
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: { type: RuntimeDefault }
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
