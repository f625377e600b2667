# Generated from deploy/source by `make generate`. Do not edit.
# After ../sidecar: reads the worker's cgroup through a shared process namespace.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: Deployment
    metadata: {name: any}
    spec:
      template:
        spec:
          shareProcessNamespace: true
          initContainers:
          - name: capacity-agent
            securityContext: {runAsUser: null, runAsGroup: null}
