{{- /*
A new secret would lose counts and bans, so one is generated only if the cluster says that there is none. Without a
cluster `lookup` returns nothing at all, whereas a cluster returns a list even if it is empty.

As a hook, the Secret is not part of the release. So no upgrade, rollback or uninstall changes it.
*/}}
{{- $name := include "tidegate.name" . }}
{{- if not (or .Values.existingSecret (lookup "v1" "Secret" .Release.Namespace $name)) }}
{{- if lookup "v1" "Secret" .Release.Namespace "" }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "tidegate.metadata" (list . "") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
data:
  {{- range list "secret" "store-password" "admin-token" "admin-read-token" }}
  {{ . }}: {{ randAlphaNum 64 | b64enc }}
  {{- end }}
{{- else }}
# No Secret is generated without a cluster. The pods wait until you create the Secret {{ $name }}, or set existingSecret.
{{- end }}
{{- end }}
