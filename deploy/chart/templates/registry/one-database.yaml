# Registries on two databases share no lock, so during a roll-out both would allocate the same capacity.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: capacity-agent-registry-database
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: capacity-agent}
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [UPDATE], resources: [deployments], resourceNames: [registry]}
  variables:
    - name: usesDatabaseSecret
      expression: >-
        [oldObject, object].map(deployment, deployment.spec.template.spec.containers.exists(container,
          container.?env.orValue([]).exists(variable, variable.name == 'CAPACITY_AGENT_DATABASE' && has(variable.valueFrom))))
  validations:
    - expression: oldObject.spec.replicas == 0 || variables.usesDatabaseSecret[0] == variables.usesDatabaseSecret[1]
      message: >-
        registrations and bookings do not move between SQLite and PostgreSQL. To switch, first run:
        kubectl -n capacity-agent scale deploy/registry --replicas=0
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: capacity-agent-registry-database
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  policyName: capacity-agent-registry-database
  validationActions: [Deny]
