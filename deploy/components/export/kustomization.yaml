# Generated from deploy/source by `make generate`. Do not edit.
# After ../sidecar: exports the worker's capacity as files.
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
            - {name: CAPACITY_AGENT_LIMITED, value: ''}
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
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,memory'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/worker-limit-memory, value: 'true'}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/conditions, path: /metadata/labels}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,worker-limit-cpu'}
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
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,worker-limit-memory'}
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
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,worker-limit-cpu,worker-limit-memory'}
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
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,!observe,!worker-limit-cpu'}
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
              - configMap: {name: capacity-agent-ca, optional: false}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: 'capacity-agent/worker=true,!observe,!worker-limit-memory'}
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
              - configMap: {name: capacity-agent-ca, optional: false}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/labels, path: /metadata/labels}
    - {op: remove, path: /spec/template/scratch}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: move, from: /spec/template/spec/containers/0/name, path: /spec/template/workerName}
    - {op: add, path: /spec/template/spec/containers/0/name, value: $worker}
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
            - {name: CAPACITY_AGENT_EXPORT, value: /run/capacity}
            volumeMounts:
            - {name: capacity-agent-export, mountPath: /run/capacity}
          volumes:
          - name: capacity-agent-export
            emptyDir: {medium: Memory, sizeLimit: 1Mi}
          containers:
          - name: $worker
            volumeMounts:
            - {name: capacity-agent-export, mountPath: /run/capacity, readOnly: true}
- target: {kind: Deployment|StatefulSet|DaemonSet|ReplicaSet, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: test, path: /spec/template/spec/containers/0/name, value: $worker}
    - {op: move, from: /spec/template/workerName, path: /spec/template/spec/containers/0/name}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        spec:
          initContainers:
          - name: capacity-agent
            env:
            - {name: CAPACITY_AGENT_LIMITED, value: ''}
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
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,memory'}
  patch: |
    - {op: add, path: /spec/template/scratch/conditions/worker-limit-memory, value: 'true'}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/conditions, path: /metadata/labels}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,worker-limit-cpu'}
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
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,worker-limit-memory'}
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
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,worker-limit-cpu,worker-limit-memory'}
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
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,!observe,!worker-limit-cpu'}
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
              - configMap: {name: capacity-agent-ca, optional: false}
- target: {kind: Job, labelSelector: 'capacity-agent/worker=true,!observe,!worker-limit-memory'}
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
              - configMap: {name: capacity-agent-ca, optional: false}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/template/scratch/labels, path: /metadata/labels}
    - {op: remove, path: /spec/template/scratch}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: move, from: /spec/template/spec/containers/0/name, path: /spec/template/workerName}
    - {op: add, path: /spec/template/spec/containers/0/name, value: $worker}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    kind: Job
    metadata: {name: any}
    spec:
      template:
        spec:
          initContainers:
          - name: capacity-agent
            env:
            - {name: CAPACITY_AGENT_EXPORT, value: /run/capacity}
            volumeMounts:
            - {name: capacity-agent-export, mountPath: /run/capacity}
          volumes:
          - name: capacity-agent-export
            emptyDir: {medium: Memory, sizeLimit: 1Mi}
          containers:
          - name: $worker
            volumeMounts:
            - {name: capacity-agent-export, mountPath: /run/capacity, readOnly: true}
- target: {kind: Job, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: test, path: /spec/template/spec/containers/0/name, value: $worker}
    - {op: move, from: /spec/template/workerName, path: /spec/template/spec/containers/0/name}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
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
                - {name: CAPACITY_AGENT_LIMITED, value: ''}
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
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,memory'}
  patch: |
    - {op: add, path: /spec/jobTemplate/spec/template/scratch/conditions/worker-limit-memory, value: 'true'}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/jobTemplate/spec/template/scratch/conditions, path: /metadata/labels}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,worker-limit-cpu'}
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
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,worker-limit-memory'}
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
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,worker-limit-cpu,worker-limit-memory'}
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
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,!observe,!worker-limit-cpu'}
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
                  - configMap: {name: capacity-agent-ca, optional: false}
- target: {kind: CronJob, labelSelector: 'capacity-agent/worker=true,!observe,!worker-limit-memory'}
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
                  - configMap: {name: capacity-agent-ca, optional: false}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: copy, from: /spec/jobTemplate/spec/template/scratch/labels, path: /metadata/labels}
    - {op: remove, path: /spec/jobTemplate/spec/template/scratch}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: move, from: /spec/jobTemplate/spec/template/spec/containers/0/name, path: /spec/jobTemplate/spec/template/workerName}
    - {op: add, path: /spec/jobTemplate/spec/template/spec/containers/0/name, value: $worker}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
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
                - {name: CAPACITY_AGENT_EXPORT, value: /run/capacity}
                volumeMounts:
                - {name: capacity-agent-export, mountPath: /run/capacity}
              volumes:
              - name: capacity-agent-export
                emptyDir: {medium: Memory, sizeLimit: 1Mi}
              containers:
              - name: $worker
                volumeMounts:
                - {name: capacity-agent-export, mountPath: /run/capacity, readOnly: true}
- target: {kind: CronJob, labelSelector: capacity-agent/worker=true}
  patch: |
    - {op: test, path: /spec/jobTemplate/spec/template/spec/containers/0/name, value: $worker}
    - {op: move, from: /spec/jobTemplate/spec/template/workerName, path: /spec/jobTemplate/spec/template/spec/containers/0/name}
