{{- if not (include "capacity-agent.issuedSecret" .) }}
# Lets the registry issue and renew its own certificate.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: registry-tls
  namespace: capacity-agent
  labels: {app.kubernetes.io/name: capacity-agent}
rules:
  # Server-side apply carries the name in its URL, so resourceNames binds `create` too.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [registry-tls]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: registry-tls
  namespace: capacity-agent
  labels: {app.kubernetes.io/name: capacity-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: registry-tls}
subjects:
  - {kind: ServiceAccount, name: registry, namespace: capacity-agent}
{{- else if .Values.tls.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: registry
  namespace: capacity-agent
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  secretName: {{ include "capacity-agent.issuedSecret" . | quote }}
  issuerRef: {{ toJson .Values.tls.issuerRef }}
  dnsNames: [registry.capacity-agent.svc, localhost]
  privateKey: {algorithm: ECDSA, size: 256}
  usages: [digital signature, server auth]
{{- end }}
