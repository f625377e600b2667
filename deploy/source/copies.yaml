# `kubectl debug --copy-to` keeps the sidecar, but drops the pod's labels and annotations. This policy lets the copy start.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: capacity-agent-copies
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints: ${pod_creation_constraints}
  matchConditions:
    # The API server itself may have put a node's topology labels on the pod.
    - name: is-a-copy
      expression: >-
        !has(object.metadata.ownerReferences)
        && object.metadata.?labels.orValue({}).all(key, key.startsWith('topology.kubernetes.io/'))
        && object.spec.?initContainers.orValue([]).exists(container, container.name == 'capacity-agent')
        && object.spec.?volumes.orValue([]).exists(volume, volume.name.startsWith('capacity-agent-identity'))
  mutations:
    # The registry's NetworkPolicy admits the worker label. In observe mode the copy takes no slot, so it starts on a full node.
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          (has(object.metadata.labels) ? [] : [JSONPatch{op: 'add', path: '/metadata/labels', value: {}}])
          + (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}])
          + [JSONPatch{op: 'add', path: '/metadata/labels/capacity-agent~1worker', value: 'true'},
            JSONPatch{op: 'add', path: '/metadata/labels/capacity-agent~1slot', value: 'false'},
            JSONPatch{op: 'add', path: '/metadata/annotations/capacity-agent~1observe', value: 'true'}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: capacity-agent-copies
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  policyName: capacity-agent-copies
  matchResources:
    objectSelector:
      matchExpressions:
        - {key: capacity-agent/worker, operator: DoesNotExist}
