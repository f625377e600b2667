# Generated from deploy/source by `make generate`. Do not edit.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [../../chart/files]
patches:
- target: {kind: ValidatingAdmissionPolicy, name: capacity-agent-limits}
  patch: |
    - {op: test, path: /spec/variables/0/name, value: injectionInstalled}
    - {op: replace, path: /spec/variables/0/expression, value: 'true'}
