# Generated from deploy/source by `make generate`. Do not edit.
# Adds the sidecar to each workload labelled capacity-agent/worker=true.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: Deployment
    metadata: {name: any}
    spec:
      template:
        metadata:
          labels: {capacity-agent/worker: 'true'}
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
            - {name: CAPACITY_AGENT_CONTAINER, value: $worker}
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
            - {name: CAPACITY_AGENT_STATUS_FILE, value: /var/lib/capacity-agent/status}
            - {name: CAPACITY_AGENT_STATE_DIR, value: /var/lib/capacity-agent}
            resources:
              requests: {cpu: 5m, memory: 64Mi}
              limits: {cpu: 100m, memory: 96Mi}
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
            - {name: capacity-agent-state, mountPath: /var/lib/capacity-agent}
            args: [run]
            restartPolicy: Always
            startupProbe:
              exec:
                command: [sh, -c, 'status=starting; polls=0; while [ ! -e "$0" ] || read -r status <"$0"; [ "${status%%:*}" =
                    starting ] && [ $polls -lt 600 ]; do sleep 0.1; polls=$((polls + 1)); done; printf %s "$status"; [ "$status"
                    = ready ]', /var/lib/capacity-agent/status]
              periodSeconds: 1
              timeoutSeconds: 90
              failureThreshold: 86400
          volumes:
          - name: capacity-agent-podinfo
            downwardAPI:
              items:
              - path: cpu_limit_milli
                resourceFieldRef: {containerName: $worker, resource: limits.cpu, divisor: 1m}
              - path: cpu_request_milli
                resourceFieldRef: {containerName: $worker, resource: requests.cpu, divisor: 1m}
              - path: memory_limit_bytes
                resourceFieldRef: {containerName: $worker, resource: limits.memory, divisor: '1'}
              - path: memory_request_bytes
                resourceFieldRef: {containerName: $worker, resource: requests.memory, divisor: '1'}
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
          - name: capacity-agent-state
            emptyDir: {medium: Memory, sizeLimit: 1Mi}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: test, path: /spec/template/spec/initContainers/0/env/4/value, value: $worker}
    - {op: copy, from: /spec/template/spec/containers/0/name, path: /spec/template/spec/initContainers/0/env/4/value}
    - {op: test, path: /spec/template/spec/volumes/0/downwardAPI/items/0/resourceFieldRef/containerName, value: $worker}
    - {op: copy, from: /spec/template/spec/containers/0/name, path: /spec/template/spec/volumes/0/downwardAPI/items/0/resourceFieldRef/containerName}
    - {op: test, path: /spec/template/spec/volumes/0/downwardAPI/items/1/resourceFieldRef/containerName, value: $worker}
    - {op: copy, from: /spec/template/spec/containers/0/name, path: /spec/template/spec/volumes/0/downwardAPI/items/1/resourceFieldRef/containerName}
    - {op: test, path: /spec/template/spec/volumes/0/downwardAPI/items/2/resourceFieldRef/containerName, value: $worker}
    - {op: copy, from: /spec/template/spec/containers/0/name, path: /spec/template/spec/volumes/0/downwardAPI/items/2/resourceFieldRef/containerName}
    - {op: test, path: /spec/template/spec/volumes/0/downwardAPI/items/3/resourceFieldRef/containerName, value: $worker}
    - {op: copy, from: /spec/template/spec/containers/0/name, path: /spec/template/spec/volumes/0/downwardAPI/items/3/resourceFieldRef/containerName}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template, path: /pod}
    - op: add
      path: /spec/template/scratch
      value:
        conditions: {capacity-agent/worker: 'true'}
    - {op: move, from: /pod, path: /spec/template/scratch/pod}
    - {op: copy, from: /spec/template/spec/containers/0, path: /spec/template/scratch/worker}
    - {op: copy, from: /metadata/labels, path: /spec/template/scratch/labels}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: Deployment
    metadata: {name: any}
    spec:
      template:
        scratch:
          pod:
            metadata:
              annotations: {capacity-agent/worker: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/pod/metadata/annotations, path: /metadata/labels}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,capacity-agent/observe=true'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/observe, value: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,capacity-agent/sidecar-cpu'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/annotated-cpu, value: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,capacity-agent/sidecar-memory'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/annotated-memory, value: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: Deployment
    metadata: {name: any}
    spec:
      template:
        scratch:
          worker:
            resources:
              limits: {capacity-agent/worker: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/worker/resources/limits, path: /metadata/labels}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,cpu'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/worker-limit-cpu, value: 'true'}
    - {op: add, path: /spec/template/scratch/conditions/limited-cpu, value: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,memory'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/worker-limit-memory, value: 'true'}
    - {op: add, path: /spec/template/scratch/conditions/limited-memory, value: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: Deployment
    metadata: {name: any}
    spec:
      template:
        scratch:
          pod:
            spec:
              resources:
                limits: {capacity-agent/worker: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/pod/spec/resources/limits, path: /metadata/labels}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,cpu'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/limited-cpu, value: 'true'}
    - {op: add, path: /spec/template/scratch/conditions/pod-cpu, value: 'true'}
    - {op: add, path: /spec/template/scratch/conditions/pod-limit-cpu, value: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,memory'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/limited-memory, value: 'true'}
    - {op: add, path: /spec/template/scratch/conditions/pod-memory, value: 'true'}
    - {op: add, path: /spec/template/scratch/conditions/pod-limit-memory, value: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: Deployment
    metadata: {name: any}
    spec:
      template:
        scratch:
          pod:
            spec:
              resources:
                requests: {capacity-agent/worker: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/pod/spec/resources/requests, path: /metadata/labels}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,cpu'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/pod-cpu, value: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,memory'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/pod-memory, value: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/conditions, path: /metadata/labels}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,annotated-cpu'}
  patch: |
    - {op: copy, from: /spec/template/metadata/annotations/capacity-agent~1sidecar-cpu, path: /spec/template/spec/initContainers/0/resources/requests/cpu}
    - {op: copy, from: /spec/template/metadata/annotations/capacity-agent~1sidecar-cpu, path: /spec/template/spec/initContainers/0/resources/limits/cpu}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,annotated-memory'}
  patch: |
    - {op: copy, from: /spec/template/metadata/annotations/capacity-agent~1sidecar-memory, path: /spec/template/spec/initContainers/0/resources/requests/memory}
    - {op: copy, from: /spec/template/metadata/annotations/capacity-agent~1sidecar-memory, path: /spec/template/spec/initContainers/0/resources/limits/memory}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,limited-cpu,limited-memory'}
  patch: |
    - {op: copy, from: /spec/template/spec/initContainers/0/resources/limits, path: /spec/template/spec/initContainers/0/resources/requests}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,!worker-limit-cpu,!pod-cpu'}
  patch: |
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/limits/cpu}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,pod-limit-cpu'}
  patch: |
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/limits/cpu}
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/requests/cpu}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,pod-cpu,!pod-limit-cpu,!worker-limit-cpu'}
  patch: |
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/limits/cpu}
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/requests/cpu}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,pod-cpu,!pod-limit-cpu,worker-limit-cpu'}
  patch: |
    - {op: add, path: /spec/template/spec/initContainers/0/resources/limits/cpu, value: '0'}
    - {op: add, path: /spec/template/spec/initContainers/0/resources/requests/cpu, value: '0'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,!worker-limit-memory,!pod-memory'}
  patch: |
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/limits/memory}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,pod-limit-memory'}
  patch: |
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/limits/memory}
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/requests/memory}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,pod-memory,!pod-limit-memory,!worker-limit-memory'}
  patch: |
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/limits/memory}
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/requests/memory}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,pod-memory,!pod-limit-memory,worker-limit-memory'}
  patch: |
    - {op: add, path: /spec/template/spec/initContainers/0/resources/limits/memory, value: '0'}
    - {op: add, path: /spec/template/spec/initContainers/0/resources/requests/memory, value: '0'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,limited-cpu'}
  patch: |
    kind: Deployment
    metadata: {name: any}
    spec:
      template:
        spec:
          initContainers:
          - name: capacity-agent
            env:
            - {name: CAPACITY_AGENT_LIMITED, value: cpu}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,limited-memory'}
  patch: |
    kind: Deployment
    metadata: {name: any}
    spec:
      template:
        spec:
          initContainers:
          - name: capacity-agent
            env:
            - {name: CAPACITY_AGENT_LIMITED, value: memory}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,limited-cpu,limited-memory'}
  patch: |
    kind: Deployment
    metadata: {name: any}
    spec:
      template:
        spec:
          initContainers:
          - name: capacity-agent
            env:
            - {name: CAPACITY_AGENT_LIMITED, value: 'cpu,memory'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,limited-cpu,limited-memory'}
  patch: |
    kind: Deployment
    metadata: {name: any}
    spec:
      template:
        spec:
          volumes:
          - name: capacity-agent-identity
            projected:
              sources:
              - serviceAccountToken: {audience: capacity-agent, path: token}
              - configMap: {name: capacity-agent-ca, optional: true}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,observe'}
  patch: |
    kind: Deployment
    metadata: {name: any}
    spec:
      template:
        spec:
          volumes:
          - name: capacity-agent-identity
            projected:
              sources:
              - serviceAccountToken: {audience: capacity-agent, path: token}
              - configMap: {name: capacity-agent-ca, optional: true}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/labels, path: /metadata/labels}
    - {op: remove, path: /spec/template/scratch}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        metadata:
          labels: {capacity-agent/worker: 'true'}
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
            - {name: CAPACITY_AGENT_CONTAINER, value: $worker}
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
            resources:
              requests: {cpu: 5m, memory: 64Mi}
              limits: {cpu: 100m, memory: 96Mi}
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
            args: [run, --once]
          volumes:
          - name: capacity-agent-podinfo
            downwardAPI:
              items:
              - path: cpu_limit_milli
                resourceFieldRef: {containerName: $worker, resource: limits.cpu, divisor: 1m}
              - path: cpu_request_milli
                resourceFieldRef: {containerName: $worker, resource: requests.cpu, divisor: 1m}
              - path: memory_limit_bytes
                resourceFieldRef: {containerName: $worker, resource: limits.memory, divisor: '1'}
              - path: memory_request_bytes
                resourceFieldRef: {containerName: $worker, resource: requests.memory, divisor: '1'}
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
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: test, path: /spec/template/spec/initContainers/0/env/4/value, value: $worker}
    - {op: copy, from: /spec/template/spec/containers/0/name, path: /spec/template/spec/initContainers/0/env/4/value}
    - {op: test, path: /spec/template/spec/volumes/0/downwardAPI/items/0/resourceFieldRef/containerName, value: $worker}
    - {op: copy, from: /spec/template/spec/containers/0/name, path: /spec/template/spec/volumes/0/downwardAPI/items/0/resourceFieldRef/containerName}
    - {op: test, path: /spec/template/spec/volumes/0/downwardAPI/items/1/resourceFieldRef/containerName, value: $worker}
    - {op: copy, from: /spec/template/spec/containers/0/name, path: /spec/template/spec/volumes/0/downwardAPI/items/1/resourceFieldRef/containerName}
    - {op: test, path: /spec/template/spec/volumes/0/downwardAPI/items/2/resourceFieldRef/containerName, value: $worker}
    - {op: copy, from: /spec/template/spec/containers/0/name, path: /spec/template/spec/volumes/0/downwardAPI/items/2/resourceFieldRef/containerName}
    - {op: test, path: /spec/template/spec/volumes/0/downwardAPI/items/3/resourceFieldRef/containerName, value: $worker}
    - {op: copy, from: /spec/template/spec/containers/0/name, path: /spec/template/spec/volumes/0/downwardAPI/items/3/resourceFieldRef/containerName}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template, path: /pod}
    - op: add
      path: /spec/template/scratch
      value:
        conditions: {capacity-agent/worker: 'true'}
    - {op: move, from: /pod, path: /spec/template/scratch/pod}
    - {op: copy, from: /spec/template/spec/containers/0, path: /spec/template/scratch/worker}
    - {op: copy, from: /metadata/labels, path: /spec/template/scratch/labels}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        scratch:
          pod:
            metadata:
              annotations: {capacity-agent/worker: 'true'}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/pod/metadata/annotations, path: /metadata/labels}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,capacity-agent/observe=true'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/observe, value: 'true'}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,capacity-agent/set-limits'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/set-limits, value: 'true'}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,capacity-agent/set-limits=none'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/sets-none, value: 'true'}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,capacity-agent/on-unlimited,capacity-agent/on-unlimited!=divide'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/custom-policy, value: 'true'}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,capacity-agent/sidecar-cpu'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/annotated-cpu, value: 'true'}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,capacity-agent/sidecar-memory'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/annotated-memory, value: 'true'}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        scratch:
          worker:
            resources:
              limits: {capacity-agent/worker: 'true'}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/worker/resources/limits, path: /metadata/labels}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,cpu'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/worker-limit-cpu, value: 'true'}
    - {op: add, path: /spec/template/scratch/conditions/limited-cpu, value: 'true'}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,memory'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/worker-limit-memory, value: 'true'}
    - {op: add, path: /spec/template/scratch/conditions/limited-memory, value: 'true'}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        scratch:
          pod:
            spec:
              resources:
                limits: {capacity-agent/worker: 'true'}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/pod/spec/resources/limits, path: /metadata/labels}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,cpu'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/limited-cpu, value: 'true'}
    - {op: add, path: /spec/template/scratch/conditions/pod-cpu, value: 'true'}
    - {op: add, path: /spec/template/scratch/conditions/pod-limit-cpu, value: 'true'}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,memory'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/limited-memory, value: 'true'}
    - {op: add, path: /spec/template/scratch/conditions/pod-memory, value: 'true'}
    - {op: add, path: /spec/template/scratch/conditions/pod-limit-memory, value: 'true'}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        scratch:
          pod:
            spec:
              resources:
                requests: {capacity-agent/worker: 'true'}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/pod/spec/resources/requests, path: /metadata/labels}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,cpu'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/pod-cpu, value: 'true'}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,memory'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/pod-memory, value: 'true'}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/conditions, path: /metadata/labels}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,annotated-cpu'}
  patch: |
    - {op: copy, from: /spec/template/metadata/annotations/capacity-agent~1sidecar-cpu, path: /spec/template/spec/initContainers/0/resources/requests/cpu}
    - {op: copy, from: /spec/template/metadata/annotations/capacity-agent~1sidecar-cpu, path: /spec/template/spec/initContainers/0/resources/limits/cpu}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,annotated-memory'}
  patch: |
    - {op: copy, from: /spec/template/metadata/annotations/capacity-agent~1sidecar-memory, path: /spec/template/spec/initContainers/0/resources/requests/memory}
    - {op: copy, from: /spec/template/metadata/annotations/capacity-agent~1sidecar-memory, path: /spec/template/spec/initContainers/0/resources/limits/memory}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,limited-cpu,limited-memory'}
  patch: |
    - {op: copy, from: /spec/template/spec/initContainers/0/resources/limits, path: /spec/template/spec/initContainers/0/resources/requests}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,!worker-limit-cpu,!pod-cpu'}
  patch: |
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/limits/cpu}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,pod-limit-cpu'}
  patch: |
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/limits/cpu}
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/requests/cpu}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,pod-cpu,!pod-limit-cpu,!worker-limit-cpu'}
  patch: |
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/limits/cpu}
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/requests/cpu}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,pod-cpu,!pod-limit-cpu,worker-limit-cpu'}
  patch: |
    - {op: add, path: /spec/template/spec/initContainers/0/resources/limits/cpu, value: '0'}
    - {op: add, path: /spec/template/spec/initContainers/0/resources/requests/cpu, value: '0'}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,!worker-limit-memory,!pod-memory'}
  patch: |
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/limits/memory}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,pod-limit-memory'}
  patch: |
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/limits/memory}
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/requests/memory}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,pod-memory,!pod-limit-memory,!worker-limit-memory'}
  patch: |
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/limits/memory}
    - {op: remove, path: /spec/template/spec/initContainers/0/resources/requests/memory}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,pod-memory,!pod-limit-memory,worker-limit-memory'}
  patch: |
    - {op: add, path: /spec/template/spec/initContainers/0/resources/limits/memory, value: '0'}
    - {op: add, path: /spec/template/spec/initContainers/0/resources/requests/memory, value: '0'}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,limited-cpu'}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        spec:
          initContainers:
          - name: capacity-agent
            env:
            - {name: CAPACITY_AGENT_LIMITED, value: cpu}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,limited-memory'}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        spec:
          initContainers:
          - name: capacity-agent
            env:
            - {name: CAPACITY_AGENT_LIMITED, value: memory}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,limited-cpu,limited-memory'}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        spec:
          initContainers:
          - name: capacity-agent
            env:
            - {name: CAPACITY_AGENT_LIMITED, value: 'cpu,memory'}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,limited-cpu,limited-memory'}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        spec:
          volumes:
          - name: capacity-agent-identity
            projected:
              sources:
              - serviceAccountToken: {audience: capacity-agent, path: token}
              - configMap: {name: capacity-agent-ca, optional: true}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,observe'}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        spec:
          volumes:
          - name: capacity-agent-identity
            projected:
              sources:
              - serviceAccountToken: {audience: capacity-agent, path: token}
              - configMap: {name: capacity-agent-ca, optional: true}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,!set-limits,!custom-policy'}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        spec:
          volumes:
          - name: capacity-agent-identity
            projected:
              sources:
              - serviceAccountToken: {audience: capacity-agent, path: token}
              - configMap: {name: capacity-agent-ca, optional: true}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,sets-none,!custom-policy'}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        spec:
          volumes:
          - name: capacity-agent-identity
            projected:
              sources:
              - serviceAccountToken: {audience: capacity-agent, path: token}
              - configMap: {name: capacity-agent-ca, optional: true}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/labels, path: /metadata/labels}
    - {op: remove, path: /spec/template/scratch}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: CronJob
    metadata: {name: any}
    spec:
      jobTemplate:
        spec:
          template:
            metadata:
              labels: {capacity-agent/worker: 'true'}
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
                - {name: CAPACITY_AGENT_CONTAINER, value: $worker}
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
                resources:
                  requests: {cpu: 5m, memory: 64Mi}
                  limits: {cpu: 100m, memory: 96Mi}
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
                args: [run, --once]
              volumes:
              - name: capacity-agent-podinfo
                downwardAPI:
                  items:
                  - path: cpu_limit_milli
                    resourceFieldRef: {containerName: $worker, resource: limits.cpu, divisor: 1m}
                  - path: cpu_request_milli
                    resourceFieldRef: {containerName: $worker, resource: requests.cpu, divisor: 1m}
                  - path: memory_limit_bytes
                    resourceFieldRef: {containerName: $worker, resource: limits.memory, divisor: '1'}
                  - path: memory_request_bytes
                    resourceFieldRef: {containerName: $worker, resource: requests.memory, divisor: '1'}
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
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: test, path: /spec/jobTemplate/spec/template/spec/initContainers/0/env/4/value, value: $worker}
    - {op: copy, from: /spec/jobTemplate/spec/template/spec/containers/0/name, path: /spec/jobTemplate/spec/template/spec/initContainers/0/env/4/value}
    - {op: test, path: /spec/jobTemplate/spec/template/spec/volumes/0/downwardAPI/items/0/resourceFieldRef/containerName, value: $worker}
    - {op: copy, from: /spec/jobTemplate/spec/template/spec/containers/0/name, path: /spec/jobTemplate/spec/template/spec/volumes/0/downwardAPI/items/0/resourceFieldRef/containerName}
    - {op: test, path: /spec/jobTemplate/spec/template/spec/volumes/0/downwardAPI/items/1/resourceFieldRef/containerName, value: $worker}
    - {op: copy, from: /spec/jobTemplate/spec/template/spec/containers/0/name, path: /spec/jobTemplate/spec/template/spec/volumes/0/downwardAPI/items/1/resourceFieldRef/containerName}
    - {op: test, path: /spec/jobTemplate/spec/template/spec/volumes/0/downwardAPI/items/2/resourceFieldRef/containerName, value: $worker}
    - {op: copy, from: /spec/jobTemplate/spec/template/spec/containers/0/name, path: /spec/jobTemplate/spec/template/spec/volumes/0/downwardAPI/items/2/resourceFieldRef/containerName}
    - {op: test, path: /spec/jobTemplate/spec/template/spec/volumes/0/downwardAPI/items/3/resourceFieldRef/containerName, value: $worker}
    - {op: copy, from: /spec/jobTemplate/spec/template/spec/containers/0/name, path: /spec/jobTemplate/spec/template/spec/volumes/0/downwardAPI/items/3/resourceFieldRef/containerName}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/jobTemplate/spec/template, path: /pod}
    - op: add
      path: /spec/jobTemplate/spec/template/scratch
      value:
        conditions: {capacity-agent/worker: 'true'}
    - {op: move, from: /pod, path: /spec/jobTemplate/spec/template/scratch/pod}
    - {op: copy, from: /spec/jobTemplate/spec/template/spec/containers/0, path: /spec/jobTemplate/spec/template/scratch/worker}
    - {op: copy, from: /metadata/labels, path: /spec/jobTemplate/spec/template/scratch/labels}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: CronJob
    metadata: {name: any}
    spec:
      jobTemplate:
        spec:
          template:
            scratch:
              pod:
                metadata:
                  annotations: {capacity-agent/worker: 'true'}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/jobTemplate/spec/template/scratch/pod/metadata/annotations, path: /metadata/labels}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,capacity-agent/observe=true'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/observe, value: 'true'}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,capacity-agent/set-limits'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/set-limits, value: 'true'}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,capacity-agent/set-limits=none'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/sets-none, value: 'true'}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,capacity-agent/on-unlimited,capacity-agent/on-unlimited!=divide'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/custom-policy, value: 'true'}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,capacity-agent/sidecar-cpu'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/annotated-cpu, value: 'true'}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,capacity-agent/sidecar-memory'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/annotated-memory, value: 'true'}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: CronJob
    metadata: {name: any}
    spec:
      jobTemplate:
        spec:
          template:
            scratch:
              worker:
                resources:
                  limits: {capacity-agent/worker: 'true'}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/jobTemplate/spec/template/scratch/worker/resources/limits, path: /metadata/labels}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,cpu'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/worker-limit-cpu, value: 'true'}
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/limited-cpu, value: 'true'}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,memory'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/worker-limit-memory, value: 'true'}
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/limited-memory, value: 'true'}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: CronJob
    metadata: {name: any}
    spec:
      jobTemplate:
        spec:
          template:
            scratch:
              pod:
                spec:
                  resources:
                    limits: {capacity-agent/worker: 'true'}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/jobTemplate/spec/template/scratch/pod/spec/resources/limits, path: /metadata/labels}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,cpu'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/limited-cpu, value: 'true'}
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/pod-cpu, value: 'true'}
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/pod-limit-cpu, value: 'true'}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,memory'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/limited-memory, value: 'true'}
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/pod-memory, value: 'true'}
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/pod-limit-memory, value: 'true'}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: CronJob
    metadata: {name: any}
    spec:
      jobTemplate:
        spec:
          template:
            scratch:
              pod:
                spec:
                  resources:
                    requests: {capacity-agent/worker: 'true'}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/jobTemplate/spec/template/scratch/pod/spec/resources/requests, path: /metadata/labels}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,cpu'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/pod-cpu, value: 'true'}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,memory'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/pod-memory, value: 'true'}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/jobTemplate/spec/template/scratch/conditions, path: /metadata/labels}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,annotated-cpu'}
  patch: |
    - {op: copy, from: /spec/jobTemplate/spec/template/metadata/annotations/capacity-agent~1sidecar-cpu, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/requests/cpu}
    - {op: copy, from: /spec/jobTemplate/spec/template/metadata/annotations/capacity-agent~1sidecar-cpu, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/limits/cpu}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,annotated-memory'}
  patch: |
    - {op: copy, from: /spec/jobTemplate/spec/template/metadata/annotations/capacity-agent~1sidecar-memory, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/requests/memory}
    - {op: copy, from: /spec/jobTemplate/spec/template/metadata/annotations/capacity-agent~1sidecar-memory, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/limits/memory}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,limited-cpu,limited-memory'}
  patch: |
    - {op: copy, from: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/limits, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/requests}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,!worker-limit-cpu,!pod-cpu'}
  patch: |
    - {op: remove, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/limits/cpu}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,pod-limit-cpu'}
  patch: |
    - {op: remove, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/limits/cpu}
    - {op: remove, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/requests/cpu}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,pod-cpu,!pod-limit-cpu,!worker-limit-cpu'}
  patch: |
    - {op: remove, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/limits/cpu}
    - {op: remove, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/requests/cpu}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,pod-cpu,!pod-limit-cpu,worker-limit-cpu'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/limits/cpu, value: '0'}
    - {op: add, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/requests/cpu, value: '0'}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,!worker-limit-memory,!pod-memory'}
  patch: |
    - {op: remove, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/limits/memory}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,pod-limit-memory'}
  patch: |
    - {op: remove, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/limits/memory}
    - {op: remove, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/requests/memory}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,pod-memory,!pod-limit-memory,!worker-limit-memory'}
  patch: |
    - {op: remove, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/limits/memory}
    - {op: remove, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/requests/memory}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,pod-memory,!pod-limit-memory,worker-limit-memory'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/limits/memory, value: '0'}
    - {op: add, path: /spec/jobTemplate/spec/template/spec/initContainers/0/resources/requests/memory, value: '0'}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,limited-cpu'}
  patch: |
    kind: CronJob
    metadata: {name: any}
    spec:
      jobTemplate:
        spec:
          template:
            spec:
              initContainers:
              - name: capacity-agent
                env:
                - {name: CAPACITY_AGENT_LIMITED, value: cpu}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,limited-memory'}
  patch: |
    kind: CronJob
    metadata: {name: any}
    spec:
      jobTemplate:
        spec:
          template:
            spec:
              initContainers:
              - name: capacity-agent
                env:
                - {name: CAPACITY_AGENT_LIMITED, value: memory}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,limited-cpu,limited-memory'}
  patch: |
    kind: CronJob
    metadata: {name: any}
    spec:
      jobTemplate:
        spec:
          template:
            spec:
              initContainers:
              - name: capacity-agent
                env:
                - {name: CAPACITY_AGENT_LIMITED, value: 'cpu,memory'}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,limited-cpu,limited-memory'}
  patch: |
    kind: CronJob
    metadata: {name: any}
    spec:
      jobTemplate:
        spec:
          template:
            spec:
              volumes:
              - name: capacity-agent-identity
                projected:
                  sources:
                  - serviceAccountToken: {audience: capacity-agent, path: token}
                  - configMap: {name: capacity-agent-ca, optional: true}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,observe'}
  patch: |
    kind: CronJob
    metadata: {name: any}
    spec:
      jobTemplate:
        spec:
          template:
            spec:
              volumes:
              - name: capacity-agent-identity
                projected:
                  sources:
                  - serviceAccountToken: {audience: capacity-agent, path: token}
                  - configMap: {name: capacity-agent-ca, optional: true}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,!set-limits,!custom-policy'}
  patch: |
    kind: CronJob
    metadata: {name: any}
    spec:
      jobTemplate:
        spec:
          template:
            spec:
              volumes:
              - name: capacity-agent-identity
                projected:
                  sources:
                  - serviceAccountToken: {audience: capacity-agent, path: token}
                  - configMap: {name: capacity-agent-ca, optional: true}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,sets-none,!custom-policy'}
  patch: |
    kind: CronJob
    metadata: {name: any}
    spec:
      jobTemplate:
        spec:
          template:
            spec:
              volumes:
              - name: capacity-agent-identity
                projected:
                  sources:
                  - serviceAccountToken: {audience: capacity-agent, path: token}
                  - configMap: {name: capacity-agent-ca, optional: true}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/jobTemplate/spec/template/scratch/labels, path: /metadata/labels}
    - {op: remove, path: /spec/jobTemplate/spec/template/scratch}
