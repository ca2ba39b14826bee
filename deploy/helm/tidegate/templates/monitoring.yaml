{{- if include "tidegate.usesOperator" . }}
# The operator gives each PodMonitor a job of its own, which the rules need.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "tidegate.metadata" (list . "") | nindent 2 }}
    {{- include "tidegate.optionalFields" .Values.monitoring.labels | indent 4 }}
spec:
  selector:
    matchLabels: {{- include "tidegate.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - { port: admin, path: /metrics }
{{- if .Values.monitoring.rules }}
{{- $rules := .Files.Get "files/rules.yaml" | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tidegate.metadata" (list . "") | nindent 2 }}
    {{- include "tidegate.optionalFields" .Values.monitoring.labels | indent 4 }}
spec:
  groups: {{- required "files/rules.yaml must link to deploy/monitoring/rules.yaml" $rules.groups | toYaml | nindent 4 }}
{{- end }}
{{- end }}
