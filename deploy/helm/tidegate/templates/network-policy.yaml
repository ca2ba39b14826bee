{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tidegate.metadata" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tidegate.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if .Values.networkPolicy.egress }}, Egress{{ end }}]
  {{- /* A rule with no peers would admit everyone, so it is left out. */}}
  ingress:
    {{- with .Values.networkPolicy.clients }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{ port: 8081 }, { port: 8080 }, { port: 5140, protocol: UDP }]
    {{- end }}
    {{- with .Values.networkPolicy.admins }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{ port: 6070 }]
    {{- end }}
    {{- if .Values.receipts }}
    - ports: [{ port: 8082 }]
    {{- end }}
  {{- with .Values.networkPolicy.egress }}
  egress:
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    {{- if not $.Values.store.url }}
    - to:
        - podSelector:
            matchLabels: {{- include "tidegate.redisSelector" $ | nindent 14 }}
      ports: [{ port: 6379 }]
    {{- end }}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
