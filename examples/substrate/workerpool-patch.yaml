# A merge patch for a WorkerPool (ate.dev/v1 or v1alpha1). Substrate copies these labels and annotations to its pods.
spec:
  template:
    labels:
      capacity-agent/inject: "true"
    annotations:
      capacity-agent/set-limits: cpu,memory
      # The limits of the largest actor: here 1 CPU and 1Gi. The memory includes the 64Mi that the worker reserves,
      # and a microVM's overhead of 4Mi plus 8Mi per GiB.
      capacity-agent/min-cpu: "1"
      capacity-agent/min-memory: 1100Mi
