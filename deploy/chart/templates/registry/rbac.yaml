apiVersion: v1
kind: ServiceAccount
metadata:
  name: registry
  namespace: capacity-agent
  labels: {app.kubernetes.io/name: capacity-agent}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capacity-agent-registry
  labels: {app.kubernetes.io/name: capacity-agent}
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods]
    verbs: [list, watch]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # Server-side apply carries the name in its URL, so resourceNames binds `create` too.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [capacity-agent-ca]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capacity-agent-registry
  labels: {app.kubernetes.io/name: capacity-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capacity-agent-registry}
subjects:
  - {kind: ServiceAccount, name: registry, namespace: capacity-agent}
---
# For `kubectl exec deploy/registry -- capacity-agent status`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capacity-agent-registry-viewer
  labels: {app.kubernetes.io/name: capacity-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capacity-agent-viewer}
subjects:
  - {kind: ServiceAccount, name: registry, namespace: capacity-agent}
