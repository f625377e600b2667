# Generated from deploy/source by `make generate`. Do not edit.
# Prefers the nodes that have the fewest workers of the namespace.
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
          topologySpreadConstraints:
          - maxSkew: 110
            topologyKey: kubernetes.io/hostname
            whenUnsatisfiable: ScheduleAnyway
            labelSelector:
              matchLabels: {capacity-agent/worker: 'true'}
              matchExpressions:
              - key: capacity-agent/slot
                operator: NotIn
                values: ['false']
