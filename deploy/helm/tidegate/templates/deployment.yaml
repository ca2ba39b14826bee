{{- $name := include "tidegate.name" . }}
{{- $secret := include "tidegate.secretName" . | quote }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tidegate.metadata" (list . "") | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" .Values.replicas) }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: {{- include "tidegate.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "tidegate.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- $annotations := deepCopy .Values.podAnnotations }}
      {{- if not (include "tidegate.usesOperator" .) }}
      {{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "6070") }}
      {{- end }}
      annotations: {{- toYaml $annotations | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # Service links are off, because Kubernetes would turn the Service's name into TIDEGATE_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tidegate.selector" . | nindent 14 }}
      {{- $fields := pick .Values "affinity" "imagePullSecrets" "initContainers" "nodeSelector" "priorityClassName" "tolerations" }}
      {{- include "tidegate.optionalFields" $fields | indent 6 }}
      containers:
        - name: tidegate
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --config=/etc/tidegate
            - --grpc=[::]:8081
            - --http=[::]:8080
            - --admin=[::]:6070
            - --syslog=[::]:5140
            {{- if .Values.receipts }}
            - --receipts=[::]:8082
            {{- end }}
          env:
            - name: TIDEGATE_SECRET
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: secret } }
            - name: TIDEGATE_PREVIOUS_SECRET
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: previous-secret, optional: true } }
            - name: TIDEGATE_ADMIN_TOKEN
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: admin-token, optional: true } }
            - name: TIDEGATE_ADMIN_READ_TOKEN
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: admin-read-token, optional: true } }
            - name: TIDEGATE_STORE
              value: {{ .Values.store.url | default (printf "redis://%s-redis:6379" $name) | quote }}
            {{- if not .Values.store.url }}
            - name: TIDEGATE_STORE_PASSWORD
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: store-password } }
            {{- else if .Values.store.passwordSecret }}
            - name: TIDEGATE_STORE_PASSWORD
              valueFrom: { secretKeyRef: {{ toJson .Values.store.passwordSecret }} }
            {{- end }}
            {{- with .Values.defaultDomain | default (include "tidegate.policy" . | fromYaml).domain }}
            - name: TIDEGATE_DEFAULT_DOMAIN
              value: {{ quote . }}
            {{- end }}
            {{- range $variable, $value := .Values.env }}
            - name: {{ quote $variable }}
              {{- if kindIs "map" $value }}
              valueFrom: {{ toJson $value }}
              {{- else }}
              {{- /* Without toJson, Helm would write a million as 1e+06. */}}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
              {{- end }}
            {{- end }}
          {{- include "tidegate.optionalFields" (pick .Values "envFrom" "resources") | indent 10 }}
          ports:
            - { name: grpc, containerPort: 8081 }
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 6070 }
            - { name: syslog, containerPort: 5140, protocol: UDP }
            {{- if .Values.receipts }}
            - { name: receipts, containerPort: 8082 }
            {{- end }}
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
          securityContext: {{- include "tidegate.containerSecurityContext" . | nindent 12 }}
          volumeMounts:
            # The whole folder is mounted, because Kubernetes never updates a file that is mounted with subPath.
            - { name: policies, mountPath: /etc/tidegate, readOnly: true }
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
        {{- with .Values.extraContainers }}{{ toYaml . | nindent 8 }}{{ end }}
      volumes:
        - name: policies
          configMap: { name: {{ $name }}-policies }
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
