# Generated from deploy/source by `make generate`. Do not edit.
resources: [injection.yaml]
