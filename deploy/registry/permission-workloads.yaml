# Written by scripts/generate_packaging.py from deploy/chart. Do not edit.
# Lets the registry read a workload's replica count, so that a fixed share needs no workers-per-node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capacity-agent-registry-workloads
  labels: {app.kubernetes.io/name: capacity-agent}
rules:
  - apiGroups: [apps]
    resources: [deployments, replicasets, statefulsets, daemonsets]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capacity-agent-registry-workloads
  labels: {app.kubernetes.io/name: capacity-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capacity-agent-registry-workloads}
subjects:
  - {kind: ServiceAccount, name: registry, namespace: capacity-agent}
