# The registry's image, as REPOSITORY:TAG or REPOSITORY@DIGEST. It is required.
image: ""

sidecar:
  # The image to inject, such as the small one from `docker build --target sidecar`. If empty, `image` is injected.
  image: ""
  # Overrides the default requests, as in {cpu: 10m, memory: 64Mi}.
  requests: {}

injection:
  enabled: true
  # MutatingAdmissionPolicy is v1 from Kubernetes 1.36, and v1beta1 on 1.34 and 1.35.
  apiVersion: v1

# Detects a worker that has neither limits nor the sidecar.
limitsPolicy:
  enabled: true
  # warn or deny. It warns by default, because omitting a CPU limit is often deliberate.
  action: warn

# The registry logs its fallback for each permission that it lacks.
permissions:
  # Read workloads, so that a fixed share needs no workers-per-node.
  workloads: true
  # Delete a pod that has no slot on its node, if its worker never started.
  replace: true
  # Add a missing limit to a worker that asks for it with capacity-agent/set-limits.
  resize: true
  # Record each workload's slot count as an annotation of its namespace, so that the scheduler enforces it.
  slotRecords: true

registry:
  # These are for up to 6,000 workers; docs/performance.md has the sizes for more.
  # There is no CPU limit, because all sidecars reconnect at once after a restart.
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 1Gi}
  # Label selectors for more pods that count as workers even without a sidecar, as in [ray.io/node-type=worker].
  selectors: []
  # More variables, as in a container's `env`. Each flag of `capacity-agent registry` is one.
  env: []
  podAnnotations: {}
  # The rest are copied into the pod's spec. Give the registry a priority at least as high as that of its workers.
  priorityClassName: ""
  imagePullSecrets: []
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  affinity: {}

# The volume for SQLite. It is not created where PostgreSQL is used.
storage:
  className: ""
  size: 1Gi
  # On OpenShift, null keeps the registry within the default constraint, restricted-v2.
  fsGroup: 65532

postgresql:
  # A Secret in the namespace capacity-agent that holds postgresql://USER:PASSWORD@HOST/DATABASE. If empty, SQLite is used.
  secret: ""
  key: url
  standbys: 1

# If both are empty, the registry issues and renews its own certificate.
tls:
  # Your own Secret, with tls.crt, tls.key and ca.crt, for the names registry.capacity-agent.svc and localhost.
  secret: ""
  # A cert-manager issuer that populates ca.crt, as in {kind: ClusterIssuer, name: internal}.
  issuerRef: {}

networkPolicy:
  enabled: true

otlp:
  # Where the registry and injected sidecars send telemetry, as in http://collector.tracing:4317. Any other scheme means TLS.
  endpoint: ""
  # The endpoint's protocol: grpc or http/protobuf. If empty, grpc is used.
  protocol: ""
  # Send log records to the endpoint too. They are still written to standard output.
  logs: false

# The Prometheus operator's PodMonitor and PrometheusRule, and a ConfigMap with the Grafana dashboard.
monitoring:
  enabled: false
  # What your Prometheus selects by, as in {release: kube-prometheus-stack}.
  labels: {}
  dashboardLabels: {grafana_dashboard: "1"}
  # Where the directory docs/ is published. Each alert links to its runbook there.
  docsUrl: docs
