# Written by scripts/generate_packaging.py from deploy/chart. Do not edit.
# Lets the registry write a share into a worker's missing limits. RBAC cannot restrict fields, so a policy does.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capacity-agent-registry-resize
  labels: {app.kubernetes.io/name: capacity-agent}
rules:
  - apiGroups: [""]
    resources: [pods/resize]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capacity-agent-registry-resize
  labels: {app.kubernetes.io/name: capacity-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capacity-agent-registry-resize}
subjects:
  - {kind: ServiceAccount, name: registry, namespace: capacity-agent}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: capacity-agent-registry-resize
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/resize]}
  matchConditions:
    - name: is-requested-by-the-registry
      expression: request.userInfo.username == 'system:serviceaccount:capacity-agent:registry'
  variables:
    - name: oldContainers
      expression: dyn(oldObject.spec.containers) + dyn(oldObject.spec.?initContainers.orValue([]))
    - name: changedContainers
      expression: >-
        (dyn(object.spec.containers) + dyn(object.spec.?initContainers.orValue([])))
        .filter(container, !(container in variables.oldContainers))
    # The statuses of the app containers, and of a changed native sidecar.
    - name: workerStatuses
      expression: >-
        dyn(oldObject.?status.?containerStatuses.orValue([])) + dyn(oldObject.?status.?initContainerStatuses.orValue([])
        .filter(status, variables.changedContainers.exists(container, container.name == status.name)))
    # The remaining variables describe the changed container, and are evaluated only if there is one.
    - name: newContainer
      expression: dyn(variables.changedContainers[0])
    - name: oldContainer
      expression: dyn(variables.oldContainers.filter(container, container.name == variables.newContainer.name)[0])
    - name: oldLimits
      expression: variables.oldContainer.?resources.?limits.orValue({})
    - name: newLimits
      expression: variables.newContainer.?resources.?limits.orValue({})
    - name: oldRequests
      expression: variables.oldContainer.?resources.?requests.orValue({})
    - name: newRequests
      expression: variables.newContainer.?resources.?requests.orValue({})
    # Kubernetes treats a limit of 0 as no limit.
    - name: addedLimits
      expression: >-
        ['cpu', 'memory'].filter(name, variables.newLimits[?name].orValue('0') != '0'
          && variables.oldLimits[?name].orValue('0') == '0'
          && dyn(oldObject.spec).?resources.?limits[?name].orValue('0') == '0')
  validations:
    - expression: oldObject.spec.?initContainers.orValue([]).exists(container, container.name == 'capacity-agent')
      message: the pod has no capacity-agent sidecar
      reason: Forbidden
    - expression: >-
        variables.workerStatuses.all(container,
          container.?containerID.orValue('') == '' && container.?restartCount.orValue(0) == 0
          && !container.?state.?running.hasValue() && !container.?state.?terminated.hasValue()
          && !container.?lastState.?running.hasValue() && !container.?lastState.?terminated.hasValue())
      message: a container of the pod has started
      reason: Forbidden
    - expression: >-
        size(variables.changedContainers) <= 1 && dyn(object.spec).?resources == dyn(oldObject.spec).?resources
        && (size(variables.changedContainers) == 0 || variables.newContainer.?resizePolicy == variables.oldContainer.?resizePolicy
          && variables.newContainer.name != 'capacity-agent'
          && (variables.newContainer.?restartPolicy.orValue('') == 'Always'
            || object.spec.containers.exists(container, container.name == variables.newContainer.name)))
      message: only the resources of one container may change, and not those of capacity-agent or of a plain init container
      reason: Forbidden
    - expression: >-
        size(variables.changedContainers) == 0 || [variables.oldLimits, variables.newLimits].all(limits, limits.all(name,
          name in variables.addedLimits || variables.oldLimits[?name] == variables.newLimits[?name]))
      message: only a missing CPU or memory limit may be added
      reason: Forbidden
    # An omitted request defaults to the new limit, and would change what the scheduler sees.
    - expression: >-
        size(variables.changedContainers) == 0 || [variables.oldRequests, variables.newRequests].all(requests, requests.all(name,
          variables.oldRequests[?name] == variables.newRequests[?name]
          || name in variables.addedLimits && !(name in variables.oldRequests) && variables.newRequests[name] == '0'))
      message: requests must stay as they are, and a missing one may only become 0 beside its new limit
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: capacity-agent-registry-resize
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  policyName: capacity-agent-registry-resize
  validationActions: [Deny, Audit]
