{{/* The Secret that another issuer populates. It is empty where the registry issues its own certificate. */}}
{{- define "capacity-agent.issuedSecret" -}}
{{ .Values.tls.secret | default (empty .Values.tls.issuerRef | ternary "" "registry-issued-tls") }}
{{- end }}

{{/* The group that makes the SQLite volume writable. It is empty where there is no volume, or the cluster chooses. */}}
{{- define "capacity-agent.fsGroup" -}}
{{ if and .Values.storage.fsGroup (not .Values.postgresql.secret) }}{{ int64 .Values.storage.fsGroup }}{{ end }}
{{- end }}
