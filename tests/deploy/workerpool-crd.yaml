# Stands in for Agent Substrate's definition: only the fields that the policies read.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workerpools.ate.dev
spec:
  group: ate.dev
  scope: Namespaced
  names: {kind: WorkerPool, plural: workerpools}
  versions:
    - name: v1
      served: true
      storage: true
      schema: &schema
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                replicas: {type: integer}
                template:
                  type: object
                  properties:
                    labels: {type: object, additionalProperties: {type: string}}
                    annotations: {type: object, additionalProperties: {type: string}}
                    resources:
                      type: object
                      properties:
                        limits: {type: object, additionalProperties: {x-kubernetes-int-or-string: true}}
                        requests: {type: object, additionalProperties: {x-kubernetes-int-or-string: true}}
    - {name: v1alpha1, served: true, storage: false, schema: *schema}
