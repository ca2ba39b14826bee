# The name is fixed and the pods carry no checksum, so Tidegate reloads an edited file and no pod restarts.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tidegate.metadata" (list . "-policies") | nindent 2 }}
  annotations:
    tidegate/policy: {{ empty .Values.policy | ternary "default" "custom" }}
data:
  {{- /* A quoted string keeps the text exact, whatever its indentation and line ends. */}}
  policy.yaml: {{ include "tidegate.policy" . | toJson }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
