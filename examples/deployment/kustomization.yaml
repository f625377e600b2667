apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
components:
  - ../../deploy/components/sidecar
  - ../../deploy/components/export
  - ../../deploy/components/cgroup
images:
  - name: capacity-agent
    newName: capacity-agent # Your image.
