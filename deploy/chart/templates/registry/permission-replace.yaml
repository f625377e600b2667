{{- if .Values.permissions.replace }}
# Lets the registry delete a pod that has no slot on its node. RBAC cannot restrict which pods, so a policy does.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capacity-agent-registry-replace
  labels: {app.kubernetes.io/name: capacity-agent}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capacity-agent-registry-replace
  labels: {app.kubernetes.io/name: capacity-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capacity-agent-registry-replace}
subjects:
  - {kind: ServiceAccount, name: registry, namespace: capacity-agent}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: capacity-agent-registry-replace
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  matchConditions:
    - name: is-requested-by-the-registry
      expression: request.userInfo.username == 'system:serviceaccount:capacity-agent:registry'
  validations:
    - expression: oldObject.spec.?initContainers.orValue([]).exists(container, container.name == 'capacity-agent')
      message: the pod has no capacity-agent sidecar
      reason: Forbidden
    - expression: >-
        oldObject.?status.?containerStatuses.orValue([]).all(container,
          container.?containerID.orValue('') == '' && container.?restartCount.orValue(0) == 0
          && !container.?state.?running.hasValue() && !container.?state.?terminated.hasValue()
          && !container.?lastState.?running.hasValue() && !container.?lastState.?terminated.hasValue())
      message: a container of the pod has started
      reason: Forbidden
    - expression: >-
        oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false)
          && owner.apiVersion == 'apps/v1' && owner.kind in ['ReplicaSet', 'StatefulSet'])
      message: no ReplicaSet or StatefulSet would replace the pod
      reason: Forbidden
    - expression: "!oldObject.metadata.?labels[?'leaderworkerset.sigs.k8s.io/name'].hasValue()"
      message: the pod belongs to a LeaderWorkerSet, which would restart its whole group
      reason: Forbidden
    - expression: request.?options.?preconditions.?uid.hasValue() && request.?options.?preconditions.?resourceVersion.hasValue()
      message: the deletion does not name the pod's uid and resourceVersion
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: capacity-agent-registry-replace
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  policyName: capacity-agent-registry-replace
  validationActions: [Deny, Audit]
{{- end }}
