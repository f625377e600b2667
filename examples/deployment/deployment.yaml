# Workers without limits, which print their capacity whenever it changes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
  labels:
    capacity-agent/worker: "true" # The components patch workloads with this label.
spec:
  replicas: 2
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
      annotations:
        capacity-agent/worker-rereads: "true" # So its share may shrink when a neighbour arrives.
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        # On the pod, so that the sidecar shares them and can read the worker's cgroup.
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: busybox:1
          command:
            - sh
            - -c
            - |
              trap exit TERM
              while true; do
                . /run/capacity/capacity.env
                now="${CAPACITY_CPU_MILLI}m CPU, $CAPACITY_MEMORY_BYTES bytes"
                [ "$now" = "$before" ] || echo "$now"
                before=$now
                sleep 2
              done
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
