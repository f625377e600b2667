# Written by scripts/generate_packaging.py from deploy/chart. Do not edit.
# The registry, on SQLite.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- caller-roles.yaml
- certificate.yaml
- deployment.yaml
- namespace.yaml
- network-policy.yaml
- one-database.yaml
- openshift.yaml
- permission-replace.yaml
- permission-resize.yaml
- permission-slot-records.yaml
- permission-workloads.yaml
- rbac.yaml
- service.yaml
- storage.yaml
