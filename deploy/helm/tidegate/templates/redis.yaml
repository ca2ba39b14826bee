{{- if not .Values.store.url }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "tidegate.metadata" (list . "-redis") | nindent 2 }}
spec:
  serviceName: {{ include "tidegate.name" . }}-redis
  selector:
    matchLabels: {{- include "tidegate.redisSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tidegate.redisSelector" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      securityContext: {{- toYaml .Values.redis.podSecurityContext | nindent 8 }}
      {{- $fields := merge (pick .Values.redis "nodeSelector" "tolerations") (pick .Values "imagePullSecrets" "priorityClassName") }}
      {{- include "tidegate.optionalFields" $fields | indent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          args:
            - redis-server
            - --requirepass
            - $(PASSWORD)
            # Eviction would drop budgets and bans, and so would a restart without the append-only file.
            - --maxmemory-policy
            - noeviction
            - --appendonly
            - "yes"
            - --maxmemory
            - {{ quote .Values.redis.maxmemory }}
          env:
            - name: PASSWORD
              valueFrom: { secretKeyRef: { name: {{ include "tidegate.secretName" . | quote }}, key: store-password } }
          ports: [{ name: redis, containerPort: 6379 }]
          readinessProbe:
            tcpSocket: { port: redis }
            periodSeconds: 2
          resources: {{- toYaml .Values.redis.resources | nindent 12 }}
          securityContext: {{- include "tidegate.containerSecurityContext" . | nindent 12 }}
          volumeMounts: [{ name: data, mountPath: /data }]
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: {{ quote .Values.redis.storage }} } }
        {{- include "tidegate.optionalFields" (pick .Values.redis "storageClassName") | indent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tidegate.metadata" (list . "-redis") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "tidegate.redisSelector" . | nindent 4 }}
  ports: [{ name: tcp-redis, port: 6379, targetPort: redis }]
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tidegate.metadata" (list . "-redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tidegate.redisSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "tidegate.selector" . | nindent 14 }}
      ports: [{ port: 6379 }]
{{- end }}
{{- end }}
