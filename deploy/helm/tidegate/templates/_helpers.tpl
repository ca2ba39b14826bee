{{/* The name is short enough for a StatefulSet's, with the suffix `-redis`. */}}
{{- define "tidegate.name" -}}
{{- $name := ternary .Release.Name (printf "%s-tidegate" .Release.Name) (contains "tidegate" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 46 | trimSuffix "-" -}}
{{- end }}

{{- define "tidegate.secretName" -}}
{{- .Values.existingSecret | default (include "tidegate.name" .) -}}
{{- end }}

{{- define "tidegate.selector" -}}
app.kubernetes.io/name: tidegate
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "tidegate.redisSelector" -}}
app.kubernetes.io/name: tidegate-redis
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* Takes the root context and a suffix for the name. The labels come last, so that a caller can add more. */}}
{{- define "tidegate.metadata" -}}
{{- $root := first . -}}
name: {{ include "tidegate.name" $root }}{{ last . }}
namespace: {{ quote $root.Release.Namespace }}
labels:
  {{- include "tidegate.selector" $root | nindent 2 }}
  app.kubernetes.io/version: {{ quote $root.Chart.AppVersion }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "tidegate.policy" -}}
{{- .Values.policy | default (.Files.Get "files/policy.yaml") -}}
{{- end }}

{{/* This is empty unless the chart creates the Prometheus Operator's resources. */}}
{{- define "tidegate.usesOperator" -}}
{{- $setting := toString .Values.monitoring.enabled -}}
{{- $isInstalled := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" -}}
{{- if or (eq $setting "true") (and (eq $setting "auto") $isInstalled) }}true{{ end -}}
{{- end }}

{{- define "tidegate.containerSecurityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: { drop: [ALL] }
{{- end }}

{{/* Writes the entries of a dictionary that are not empty. */}}
{{- define "tidegate.optionalFields" -}}
{{- range $name, $value := . }}
{{- if $value }}
{{ toYaml (dict $name $value) }}
{{- end }}
{{- end }}
{{- end }}
