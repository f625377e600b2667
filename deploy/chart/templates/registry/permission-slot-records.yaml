{{- if .Values.permissions.slotRecords }}
# Lets the registry record slot counts on namespaces. RBAC cannot restrict fields, so a policy does.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capacity-agent-registry-slot-records
  labels: {app.kubernetes.io/name: capacity-agent}
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capacity-agent-registry-slot-records
  labels: {app.kubernetes.io/name: capacity-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capacity-agent-registry-slot-records}
subjects:
  - {kind: ServiceAccount, name: registry, namespace: capacity-agent}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: capacity-agent-registry-slot-records
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [namespaces]}
  matchConditions:
    - name: is-requested-by-the-registry
      expression: request.userInfo.username == 'system:serviceaccount:capacity-agent:registry'
  variables:
    - name: oldAnnotations
      expression: oldObject.metadata.?annotations.orValue({})
    - name: newAnnotations
      expression: object.metadata.?annotations.orValue({})
    - name: changedKeys
      expression: variables.newAnnotations.filter(key, variables.newAnnotations[?key] != variables.oldAnnotations[?key])
    - name: countPattern
      expression: "'^([1-9][0-9]{0,2}|1000)$'"
  validations:
    - expression: >-
        object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && object.metadata.?generateName == oldObject.metadata.?generateName
        && object.?spec == oldObject.?spec
        && variables.changedKeys.all(key, key.startsWith('slots.capacity-agent/'))
      message: only slots.capacity-agent/ annotations may change
      reason: Forbidden
    - expression: variables.oldAnnotations.all(key, key in variables.newAnnotations)
      message: no annotation may be removed
      reason: Forbidden
    - expression: variables.changedKeys.all(key, variables.newAnnotations[key].matches(variables.countPattern))
      message: a slot count must be an integer from 1 to 1000
      reason: Forbidden
    - expression: >-
        variables.changedKeys.all(key, !(key in variables.oldAnnotations)
          || variables.oldAnnotations[key].matches(variables.countPattern)
            && int(variables.newAnnotations[key]) > int(variables.oldAnnotations[key]))
      message: an existing annotation may only be raised from one slot count to a higher one
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: capacity-agent-registry-slot-records
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  policyName: capacity-agent-registry-slot-records
  validationActions: [Deny, Audit]
{{- end }}
