# Allows the sidecar to reach the capacity registry where Substrate restricts its workers' egress, as v1.1.0 does.
# Substrate's own policy allows DNS. Do not apply this where egress is open: it would deny all other egress.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: capacity-agent-substrate-egress
spec:
  podSelector:
    matchLabels:
      capacity-agent/worker: "true"
    matchExpressions:
      - {key: ate.dev/worker-pool, operator: Exists}
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: capacity-agent
          podSelector:
            matchLabels:
              app.kubernetes.io/name: capacity-agent
              app.kubernetes.io/component: registry
      ports:
        - {protocol: TCP, port: 7510}
