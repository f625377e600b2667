# The sidecar's spec. `make generate` builds the kustomize components, the injection policies and a SkyPilot task from it.
# Each part adds to the container and to the pod's volumes. A placeholder like $worker depends on the pod.

# The sidecar's requests reduce every worker's share. docs/performance.md has its measured usage.
requests: {cpu: 5m, memory: 64Mi}
# Set only where the worker has a limit; without them the pod would lose its cgroup limit and its Guaranteed class.
# They allow a fast start, and `explain` under `kubectl exec`.
limits: {cpu: 100m, memory: 96Mi}

# The topology spread constraints of a pod with a fixed share.
constraints:
  # With more minDomains than there are nodes, the global minimum is 0, so maxSkew is the most pods on one node.
  cap:
    maxSkew: $slot_count
    minDomains: 1000000
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: DoNotSchedule
    labelSelector: &slot_selector
      matchLabels: {capacity-agent/worker: "true"}
      matchExpressions: [{key: capacity-agent/slot, operator: NotIn, values: ["false"]}]
  # Karpenter treats a soft maxSkew as the most pods on a new node, so it may not be below the slot count.
  soft: {maxSkew: $slot_count, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway, labelSelector: *slot_selector}
  # The scheduler's default.
  zone: {maxSkew: 5, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway, labelSelector: $workload_selector}

base:
  container:
    name: capacity-agent
    image: $image
    imagePullPolicy: IfNotPresent
    env:
      - {name: CAPACITY_AGENT_REGISTRY, value: "registry.capacity-agent.svc:7510"}
      - {name: CAPACITY_AGENT_TLS_CA, value: /var/run/capacity-agent/ca.crt}
      - {name: CAPACITY_AGENT_TOKEN_FILE, value: /var/run/capacity-agent/token}
      - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
      - {name: CAPACITY_AGENT_CONTAINER, value: $worker}
      - {name: CAPACITY_AGENT_LIMITED, value: $limited_resources}
    resources: $resources
    securityContext:
      runAsNonRoot: true
      # Explicit, because a pod's `runAsUser: 0` would override the image's user.
      runAsUser: 65532
      runAsGroup: 65532
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
    terminationMessagePolicy: FallbackToLogsOnError
    volumeMounts:
      - {name: capacity-agent-podinfo, mountPath: /etc/podinfo, readOnly: true}
      - {name: capacity-agent-identity, mountPath: /var/run/capacity-agent, readOnly: true}
  volumes:
    - name: capacity-agent-podinfo
      downwardAPI:
        items:
          # The default divisor, 1, would round CPU up to whole cores.
          - {path: cpu_limit_milli, resourceFieldRef: {containerName: $worker, resource: limits.cpu, divisor: 1m}}
          - {path: cpu_request_milli, resourceFieldRef: {containerName: $worker, resource: requests.cpu, divisor: 1m}}
          - {path: memory_limit_bytes, resourceFieldRef: {containerName: $worker, resource: limits.memory, divisor: "1"}}
          - {path: memory_request_bytes, resourceFieldRef: {containerName: $worker, resource: requests.memory, divisor: "1"}}
          - {path: name, fieldRef: {fieldPath: metadata.name}}
          - {path: namespace, fieldRef: {fieldPath: metadata.namespace}}
          - {path: uid, fieldRef: {fieldPath: metadata.uid}}
    - name: capacity-agent-identity
      projected:
        sources:
          - serviceAccountToken: {audience: capacity-agent, path: token}
          - configMap: {name: capacity-agent-ca, optional: $is_ca_optional} # The registry publishes it.

# The pod annotations capacity-agent/NAME. A value that does not match the pattern gets a warning with the hint.
# `variable` receives the annotation's value, and is empty, meaning unset, without it. The others change the pod's spec.
annotations:
  set-limits:
    variable: CAPACITY_AGENT_SET_LIMITS
    pattern: "(cpu|memory|cpu, *memory|memory, *cpu|none)"
    hint: cpu, memory, cpu,memory or none
  export: &boolean {pattern: (true|false), hint: '"true" or "false"'}
  export-files:
    variable: CAPACITY_AGENT_EXPORT_FILES
    pattern: "[^,=]+=(cpu|memory):[0-9]+[A-Za-z]*(,[^,=]+=(cpu|memory):[0-9]+[A-Za-z]*)*"
    hint: a list like limits/cpu=cpu:1m,limits/memory=memory:1Mi
  worker-rereads: {<<: *boolean, variable: CAPACITY_AGENT_WORKER_REREADS}
  observe: {<<: *boolean, variable: CAPACITY_AGENT_OBSERVE}
  on-unlimited:
    variable: CAPACITY_AGENT_ON_UNLIMITED
    pattern: "(divide|refuse|request|(cpu|memory)=(divide|refuse|request)(, *(cpu|memory)=(divide|refuse|request))?)"
    hint: divide, refuse, request, or a pair like cpu=divide,memory=refuse
  workers-per-node:
    variable: CAPACITY_AGENT_WORKERS_PER_NODE
    pattern: "([1-9][0-9]{0,2}|1000)"
    hint: an integer from 1 to 1000
  min-cpu: {variable: CAPACITY_AGENT_MIN_CPU, pattern: "[0-9]*[.]?[0-9]+m?", hint: a quantity like 250m}
  min-memory:
    variable: CAPACITY_AGENT_MIN_MEMORY
    pattern: "[0-9]*[.]?[0-9]+([kMGTPE]|[KMGTPE]i|e[0-9]+)?"
    hint: a quantity like 512Mi or 1Gi
  otlp-endpoint:
    variable: OTEL_EXPORTER_OTLP_ENDPOINT
    pattern: "https?://[^ /]+(/[^ ]*)?"
    hint: a URL like http://collector:4317, because the exporter uses TLS unless the scheme is http
  otlp-protocol: {variable: OTEL_EXPORTER_OTLP_PROTOCOL, pattern: (grpc|http/protobuf), hint: grpc or http/protobuf}
  logs-exporter: {variable: OTEL_LOGS_EXPORTER, pattern: (otlp|none), hint: otlp or none}
  container: {pattern: ".*", hint: a container's name}
  once: *boolean
  spread: *boolean
  on-full: {pattern: (wait|overcommit), hint: wait or overcommit}
  cgroup: {pattern: (process|host), hint: process or host}
  sidecar-cpu: {pattern: "([1-9][0-9]{0,3}m|[1-9]|0[.][0-9]{0,2}[1-9]0?)", hint: a quantity from 1m to 9}
  sidecar-memory: {pattern: "([1-9][0-9]{0,3}Mi?|[1-9]Gi?)", hint: an integer of Mi or Gi like 128Mi}

# A native sidecar. No readiness or liveness probe: neither may take a running worker out of service.
continuous:
  container:
    args: [run]
    restartPolicy: Always
    env:
      - {name: CAPACITY_AGENT_STATUS_FILE, value: /var/lib/capacity-agent/status}
      - {name: CAPACITY_AGENT_STATE_DIR, value: /var/lib/capacity-agent}
    # This probe blocks the worker's start. A restart would not shorten the wait, so the container is restarted only after a day or more.
    # An exec probe needs no port that the worker or a mesh could bind, and `kubectl describe pod` shows what it prints.
    # The kubelet records an `Unhealthy` Event for each failure, so the command waits a minute while the status is `starting`.
    startupProbe:
      exec:
        command:
          - sh
          - -c
          - >-
            status=starting; polls=0;
            while [ ! -e "$0" ] || read -r status <"$0"; [ "${status%%:*}" = starting ] && [ $polls -lt 600 ];
            do sleep 0.1; polls=$((polls + 1)); done;
            printf %s "$status"; [ "$status" = ready ]
          - /var/lib/capacity-agent/status
      periodSeconds: 1
      timeoutSeconds: 90
      failureThreshold: 86400
    volumeMounts:
      - {name: capacity-agent-state, mountPath: /var/lib/capacity-agent}
  volumes:
    # In memory, because a volume on disk stops the cluster autoscaler from draining the node.
    - {name: capacity-agent-state, emptyDir: {medium: Memory, sizeLimit: 1Mi}}

# A plain init container. A native sidecar that refused would restart for ever, and its Job would never fail.
once:
  container:
    args: [run, --once]

export:
  container:
    env:
      - {name: CAPACITY_AGENT_EXPORT, value: /run/capacity}
    volumeMounts:
      - {name: capacity-agent-export, mountPath: /run/capacity}
  volumes:
    - {name: capacity-agent-export, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
  workerMount: {name: capacity-agent-export, mountPath: /run/capacity, readOnly: true}

host-cgroup:
  container:
    env:
      - {name: CAPACITY_AGENT_HOST_CGROUP, value: /host/cgroup}
    volumeMounts:
      - {name: capacity-agent-cgroup, mountPath: /host/cgroup, readOnly: true}
  volumes:
    - {name: capacity-agent-cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
