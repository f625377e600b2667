# Flyte runs tasks in a namespace named PROJECT-DOMAIN, and drops extra containers from a cluster pod template.
apiVersion: v1
kind: Namespace
metadata:
  name: myproject-development
  labels:
    capacity-agent/inject: "true"
  annotations:
    capacity-agent/export: "true"
    # Flyte copies requests into missing limits, so this matters only to a task with neither.
    capacity-agent/workers-per-node: "8"
