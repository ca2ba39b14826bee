{{- /* These checks are not in the schema, because its errors cannot say what to do. */}}
{{- if regexMatch "://[^@]*:[^@]*@" .Values.store.url }}
{{- fail "a password in store.url would show in the Deployment; put it in a Secret, and set store.passwordSecret" }}
{{- end }}

{{- if and .Values.store.passwordSecret (not .Values.store.url) }}
{{- fail "store.passwordSecret is for your own Redis, so set store.url too" }}
{{- end }}

{{- $listeners := "the chart's Services and probes depend on it" }}
{{- $secret := "put it in the Secret" }}
{{- $reserved := dict
  "ADMIN" $listeners "ADMIN_TLS" $listeners "GRPC" $listeners "HTTP" $listeners "SYSLOG" $listeners
  "SECRET" $secret "PREVIOUS_SECRET" $secret "ADMIN_TOKEN" $secret "ADMIN_READ_TOKEN" $secret
  "CONFIG" "use policy and files" "DEFAULT_DOMAIN" "use defaultDomain" "RECEIPTS" "use receipts"
  "STORE" "use store.url" "STORE_PASSWORD" "use store.passwordSecret" }}
{{- range $name, $advice := $reserved }}
{{- if hasKey ($.Values.env | default dict) (print "TIDEGATE_" $name) }}
{{- fail (printf "env cannot set TIDEGATE_%s; %s" $name $advice) }}
{{- end }}
{{- end }}

{{- $live := lookup "v1" "ConfigMap" .Release.Namespace (printf "%s-policies" (include "tidegate.name" .)) }}
{{- if and (not .Values.policy) (eq (dig "metadata" "annotations" "tidegate/policy" "" $live) "custom") }}
{{- fail "this upgrade would replace your policy with the default one; add --set-file policy=FILE, or --reuse-values" }}
{{- end }}
