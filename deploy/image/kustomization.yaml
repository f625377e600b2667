# List this directory under `transformers:`, and `images:` names the injected image as well as the registry's.
# A component would not work, because components run before `images:`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - transformer.yaml
