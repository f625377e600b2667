{{- /* Helm needs the namespace of its release before it installs anything, so a chart cannot create that one. */}}
{{- if ne .Release.Namespace "capacity-agent" }}
apiVersion: v1
kind: Namespace
metadata:
  name: capacity-agent
  labels:
    app.kubernetes.io/name: capacity-agent
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
  annotations:
    helm.sh/resource-policy: keep # It holds the database and the CA.
{{- end }}
