# Written by scripts/generate_packaging.py from deploy/chart. Do not edit.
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
