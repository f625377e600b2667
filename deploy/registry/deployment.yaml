# Written by scripts/generate_packaging.py from deploy/chart. Do not edit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: registry
  namespace: capacity-agent
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  replicas: 1
  strategy:
    type: Recreate # The volume allows only one writer.
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: capacity-agent
      app.kubernetes.io/component: registry
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: registry
      nodeSelector: {"kubernetes.io/os":"linux"}
      # The user is the image's, so that OpenShift may choose another.
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: registry
          image: "capacity-agent"
          args: [registry]
          # Variables, not flags, so that a patch can change one by name.
          env:
            - {name: CAPACITY_AGENT_LISTEN, value: "[::]:7510"}
            - {name: CAPACITY_AGENT_HEALTH_LISTEN, value: "[::]:7511"}
            - {name: CAPACITY_AGENT_METRICS_LISTEN, value: "[::]:9464"}
            - {name: CAPACITY_AGENT_DATABASE, value: "sqlite:////var/lib/capacity-agent/registry.db"}
            - {name: CAPACITY_AGENT_SELECTOR, value: "capacity-agent/worker=true;ate.dev/worker-pool"}
            - {name: CAPACITY_AGENT_TLS_CERT, value: /etc/capacity-agent/tls.crt}
            - {name: CAPACITY_AGENT_TLS_KEY, value: /etc/capacity-agent/tls.key}
            - {name: CAPACITY_AGENT_PUBLISH_CA, value: /etc/capacity-agent/ca.crt}
            - {name: CAPACITY_AGENT_TLS_SECRET, value: capacity-agent/registry-tls}
            # These three are for `status` and `explain` under `kubectl exec`, which may run in a standby.
            - {name: CAPACITY_AGENT_REGISTRY, value: "localhost:7510"}
            - {name: CAPACITY_AGENT_TLS_CA, value: /etc/capacity-agent/ca.crt}
            - {name: CAPACITY_AGENT_TOKEN_FILE, value: /var/run/capacity-agent/token}
          ports:
            - {name: grpc, containerPort: 7510}
            - {name: health, containerPort: 7511}
            - {name: metrics, containerPort: 9464}
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 500m
              memory: 1Gi
          startupProbe:
            grpc: {port: 7511, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 7511, service: readiness}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 7511, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /var/lib/capacity-agent}
            # `readOnly` is explicit even when false, because Helm keeps unspecified fields of an object that it adopts.
            - {name: certificates, mountPath: /etc/capacity-agent, readOnly: false}
            - {name: token, mountPath: /var/run/capacity-agent, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: registry}
        - name: certificates
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: capacity-agent, path: token}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
