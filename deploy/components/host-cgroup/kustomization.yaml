# Generated from deploy/source by `make generate`. Do not edit.
# After ../sidecar: reads the worker's cgroup through a host mount.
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
          initContainers:
          - name: capacity-agent
            env:
            - {name: CAPACITY_AGENT_HOST_CGROUP, value: /host/cgroup}
            volumeMounts:
            - {name: capacity-agent-cgroup, mountPath: /host/cgroup, readOnly: true}
          volumes:
          - name: capacity-agent-cgroup
            hostPath: {path: /sys/fs/cgroup, type: Directory}
