{{- if .Values.limitsPolicy.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: capacity-agent-limits
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [replicationcontrollers]}
      - apiGroups: [apps]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [deployments, statefulsets, daemonsets, replicasets]
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
      - {apiGroups: [ate.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [workerpools]}
  variables:
    # Without injection, the label `capacity-agent/inject` has no effect. deploy/injection patches this variable by index.
    - name: injectionInstalled
      expression: {{ quote .Values.injection.enabled }}
    - name: kind
      expression: request.kind.kind
    # dyn() because each kind has only some of these fields.
    - name: template
      expression: >-
        variables.kind == 'Pod' ? dyn(object)
        : variables.kind == 'CronJob' ? dyn(object).spec.jobTemplate.spec.template
        : dyn(object).spec.?template.orValue({})
    # Scaling an old workload, or removing its finalizer, must stay possible.
    - name: isTemplateUnchanged
      expression: >-
        request.operation == 'UPDATE' && variables.template == (
          variables.kind == 'CronJob' ? dyn(oldObject).spec.jobTemplate.spec.template
          : dyn(oldObject).spec.?template.orValue({}))
    # A WorkerPool's template has no `metadata`: Agent Substrate copies `spec.template.labels` to its pods.
    - name: labels
      expression: >-
        variables.kind == 'WorkerPool' ? variables.template.?labels.orValue({})
        : variables.template.?metadata.?labels.orValue({})
    - name: annotations
      expression: variables.template.?metadata.?annotations.orValue({})
    - name: requestsInjection
      expression: >-
        'capacity-agent/inject' in variables.labels ? variables.labels['capacity-agent/inject'] == 'true'
        : variables.kind != 'DaemonSet'
          && !dyn(object).metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet')
          && namespaceObject.metadata.?labels[?'capacity-agent/inject'].orValue('') == 'true'
    - name: isWorker
      expression: >-
        variables.kind == 'WorkerPool' || 'ate.dev/worker-pool' in variables.labels || variables.requestsInjection
        || variables.labels[?'capacity-agent/worker'].orValue('') == 'true'
        || dyn(object).metadata.?labels[?'capacity-agent/worker'].orValue('') == 'true'
    # A pod is validated after injection, so only its containers count.
    - name: hasSidecar
      expression: >-
        variables.template.?spec.?initContainers.orValue([]).exists(container, container.name == 'capacity-agent')
        || variables.kind != 'Pod' && variables.injectionInstalled && variables.requestsInjection
    - name: workerName
      expression: >-
        ['capacity-agent/container', 'primary_container_name', 'kubectl.kubernetes.io/default-container']
        .map(key, variables.annotations[?key].orValue(''))
        .filter(name, variables.template.spec.containers.exists(container, container.name == name))[?0].orValue('')
    # Where no container is named, any of them may be the worker. A WorkerPool's template has a container's `resources`.
    - name: candidateContainers
      expression: >-
        variables.kind == 'WorkerPool' ? dyn([variables.template])
        : dyn(variables.template.spec.containers.filter(container,
          variables.workerName == '' || container.name == variables.workerName))
    - name: unlimitedResources
      expression: >-
        ['cpu', 'memory'].filter(resource, variables.candidateContainers.exists(container,
          ![container, variables.template.?spec.orValue({})].exists(scope,
            quantity(string(dyn(scope.?resources.?limits[?resource].orValue('0')))).isGreaterThan(quantity('0')))))
  validations:
    - expression: >-
        !variables.isWorker || variables.isTemplateUnchanged || variables.hasSidecar || size(variables.unlimitedResources) == 0
      messageExpression: >-
        'this worker has no ' + variables.unlimitedResources.join(' or ') + ' limit and no capacity-agent sidecar, '
        + 'so it will use the whole node as its capacity. Set '
        + (variables.kind == 'WorkerPool' ? 'spec.template.resources.limits' : 'resources.limits')
        + (!variables.injectionInstalled ? ', or add the sidecar (injection is not installed in this cluster).'
           : variables.kind == 'WorkerPool' ? ', or set capacity-agent/inject=true in spec.template.labels.'
           : ', or label the pod capacity-agent/inject=true.')
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: capacity-agent-limits
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  policyName: capacity-agent-limits
  validationActions: [{{ title .Values.limitsPolicy.action }}, Audit]
  matchResources:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, capacity-agent]}
{{- end }}
