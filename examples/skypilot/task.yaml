# Generated from deploy/source by `make generate`. Do not edit.
run: |
  . /run/capacity/capacity.env
  echo "$CAPACITY_CPUS CPUs"
config:
  kubernetes:
    pod_config:
      metadata:
        labels: {capacity-agent/worker: 'true'}
        annotations: {capacity-agent/container: ray-node, capacity-agent/on-unlimited: request}
      spec:
        initContainers:
        - name: capacity-agent
          image: capacity-agent
          imagePullPolicy: IfNotPresent
          env:
          - {name: CAPACITY_AGENT_REGISTRY, value: 'registry.capacity-agent.svc:7510'}
          - {name: CAPACITY_AGENT_TLS_CA, value: /var/run/capacity-agent/ca.crt}
          - {name: CAPACITY_AGENT_TOKEN_FILE, value: /var/run/capacity-agent/token}
          - name: NODE_NAME
            valueFrom:
              fieldRef: {fieldPath: spec.nodeName}
          - {name: CAPACITY_AGENT_CONTAINER, value: ray-node}
          - {name: CAPACITY_AGENT_LIMITED, value: ''}
          - name: CAPACITY_AGENT_SET_LIMITS
            valueFrom:
              fieldRef: {fieldPath: 'metadata.annotations[''capacity-agent/set-limits'']'}
          - name: CAPACITY_AGENT_EXPORT_FILES
            valueFrom:
              fieldRef: {fieldPath: 'metadata.annotations[''capacity-agent/export-files'']'}
          - name: CAPACITY_AGENT_WORKER_REREADS
            valueFrom:
              fieldRef: {fieldPath: 'metadata.annotations[''capacity-agent/worker-rereads'']'}
          - name: CAPACITY_AGENT_OBSERVE
            valueFrom:
              fieldRef: {fieldPath: 'metadata.annotations[''capacity-agent/observe'']'}
          - name: CAPACITY_AGENT_ON_UNLIMITED
            valueFrom:
              fieldRef: {fieldPath: 'metadata.annotations[''capacity-agent/on-unlimited'']'}
          - name: CAPACITY_AGENT_WORKERS_PER_NODE
            valueFrom:
              fieldRef: {fieldPath: 'metadata.annotations[''capacity-agent/workers-per-node'']'}
          - name: CAPACITY_AGENT_MIN_CPU
            valueFrom:
              fieldRef: {fieldPath: 'metadata.annotations[''capacity-agent/min-cpu'']'}
          - name: CAPACITY_AGENT_MIN_MEMORY
            valueFrom:
              fieldRef: {fieldPath: 'metadata.annotations[''capacity-agent/min-memory'']'}
          - name: OTEL_EXPORTER_OTLP_ENDPOINT
            valueFrom:
              fieldRef: {fieldPath: 'metadata.annotations[''capacity-agent/otlp-endpoint'']'}
          - name: OTEL_EXPORTER_OTLP_PROTOCOL
            valueFrom:
              fieldRef: {fieldPath: 'metadata.annotations[''capacity-agent/otlp-protocol'']'}
          - name: OTEL_LOGS_EXPORTER
            valueFrom:
              fieldRef: {fieldPath: 'metadata.annotations[''capacity-agent/logs-exporter'']'}
          - {name: CAPACITY_AGENT_EXPORT, value: /run/capacity}
          resources:
            requests: {cpu: 5m, memory: 64Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
          - {name: capacity-agent-podinfo, mountPath: /etc/podinfo, readOnly: true}
          - {name: capacity-agent-identity, mountPath: /var/run/capacity-agent, readOnly: true}
          - {name: capacity-agent-export, mountPath: /run/capacity}
          args: [run, --once]
        volumes:
        - name: capacity-agent-podinfo
          downwardAPI:
            items:
            - path: cpu_limit_milli
              resourceFieldRef: {containerName: ray-node, resource: limits.cpu, divisor: 1m}
            - path: cpu_request_milli
              resourceFieldRef: {containerName: ray-node, resource: requests.cpu, divisor: 1m}
            - path: memory_limit_bytes
              resourceFieldRef: {containerName: ray-node, resource: limits.memory, divisor: '1'}
            - path: memory_request_bytes
              resourceFieldRef: {containerName: ray-node, resource: requests.memory, divisor: '1'}
            - path: name
              fieldRef: {fieldPath: metadata.name}
            - path: namespace
              fieldRef: {fieldPath: metadata.namespace}
            - path: uid
              fieldRef: {fieldPath: metadata.uid}
        - name: capacity-agent-identity
          projected:
            sources:
            - serviceAccountToken: {audience: capacity-agent, path: token}
            - configMap: {name: capacity-agent-ca, optional: false}
        - name: capacity-agent-export
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        containers:
        - volumeMounts:
          - {name: capacity-agent-export, mountPath: /run/capacity, readOnly: true}
