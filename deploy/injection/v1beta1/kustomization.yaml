# Generated from deploy/source by `make generate`. Do not edit.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../v1]
patches:
- target: {kind: 'MutatingAdmissionPolicy(Binding)?', labelSelector: app.kubernetes.io/name=capacity-agent}
  patch: |
    - {op: replace, path: /apiVersion, value: admissionregistration.k8s.io/v1beta1}
