{{- $size := len (include "tidegate.policy" .) }}
{{- range .Values.files }}{{ $size = add $size (len .) }}{{ end }}
{{- if gt (int $size) 1048576 }}
{{- fail "the policy and `files` are larger than a ConfigMap's 1 MiB; put large lists in `extraVolumes`" }}
{{- end }}
{{- $lists := (include "tidegate.policy" . | fromYaml).lists }}
{{- if and (kindIs "map" $lists) (empty .Values.extraVolumeMounts) }}
{{- range $name, $list := $lists }}
{{- if and (kindIs "map" $list) (kindIs "string" $list.file) (not (isAbs $list.file)) (not (hasKey $.Values.files (clean $list.file))) }}
{{- fail (printf "the list `%s` needs the file %s; add it to `files`, or mount it" $name $list.file) }}
{{- end }}
{{- end }}
{{- end }}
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
