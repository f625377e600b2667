{{- $postgresql := .Values.postgresql.secret }}
{{- $issued := include "capacity-agent.issuedSecret" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: registry
  namespace: capacity-agent
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  {{- if $postgresql }}
  replicas: {{ add1 .Values.postgresql.standbys }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- else }}
  replicas: 1
  strategy:
    type: Recreate # The volume allows only one writer.
  {{- end }}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: capacity-agent
      app.kubernetes.io/component: registry
  template:
    metadata:
      labels: *labels
      {{- with .Values.registry.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: registry
      {{- range $field := list "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values.registry $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if $postgresql }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {app.kubernetes.io/component: registry}
      {{- end }}
      # The user is the image's, so that OpenShift may choose another.
      securityContext:
        runAsNonRoot: true
        {{- with include "capacity-agent.fsGroup" . }}
        fsGroup: {{ . }}
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: registry
          image: {{ required "name the image, as in --set image=REPOSITORY:TAG" .Values.image | quote }}
          args: [registry]
          # Variables, not flags, so that a patch can change one by name.
          env:
            - {name: CAPACITY_AGENT_LISTEN, value: "[::]:7510"}
            - {name: CAPACITY_AGENT_HEALTH_LISTEN, value: "[::]:7511"}
            - {name: CAPACITY_AGENT_METRICS_LISTEN, value: "[::]:9464"}
            {{- if $postgresql }}
            - name: CAPACITY_AGENT_DATABASE
              valueFrom:
                secretKeyRef: {name: {{ quote $postgresql }}, key: {{ quote .Values.postgresql.key }}}
            {{- else }}
            - {name: CAPACITY_AGENT_DATABASE, value: "sqlite:////var/lib/capacity-agent/registry.db"}
            {{- end }}
            - {name: CAPACITY_AGENT_SELECTOR, value: {{ prepend .Values.registry.selectors "capacity-agent/worker=true;ate.dev/worker-pool" | join ";" | quote }}}
            - {name: CAPACITY_AGENT_TLS_CERT, value: /etc/capacity-agent/tls.crt}
            - {name: CAPACITY_AGENT_TLS_KEY, value: /etc/capacity-agent/tls.key}
            - {name: CAPACITY_AGENT_PUBLISH_CA, value: /etc/capacity-agent/ca.crt}
            {{- if not $issued }}
            - {name: CAPACITY_AGENT_TLS_SECRET, value: capacity-agent/registry-tls}
            {{- end }}
            {{- if not .Values.permissions.replace }}
            - {name: CAPACITY_AGENT_NO_REPLACE, value: "true"}
            {{- end }}
            {{- with .Values.otlp.endpoint }}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.otlp.protocol }}
            - {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ quote . }}}
            {{- end }}
            {{- if .Values.otlp.logs }}
            {{- $_ := required "otlp.logs needs otlp.endpoint" .Values.otlp.endpoint }}
            - {name: OTEL_LOGS_EXPORTER, value: otlp}
            {{- end }}
            # These three are for `status` and `explain` under `kubectl exec`, which may run in a standby.
            - {name: CAPACITY_AGENT_REGISTRY, value: "{{ if $postgresql }}registry.capacity-agent.svc{{ else }}localhost{{ end }}:7510"}
            - {name: CAPACITY_AGENT_TLS_CA, value: /etc/capacity-agent/ca.crt}
            - {name: CAPACITY_AGENT_TOKEN_FILE, value: /var/run/capacity-agent/token}
            {{- range .Values.registry.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7510}
            - {name: health, containerPort: 7511}
            - {name: metrics, containerPort: 9464}
          resources:
            {{- toYaml .Values.registry.resources | nindent 12 }}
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
            {{- if not $postgresql }}
            - {name: data, mountPath: /var/lib/capacity-agent}
            {{- end }}
            # `readOnly` is explicit even when false, because Helm keeps unspecified fields of an object that it adopts.
            - {name: certificates, mountPath: /etc/capacity-agent, readOnly: {{ ne $issued "" }}}
            - {name: token, mountPath: /var/run/capacity-agent, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        {{- if not $postgresql }}
        - name: data
          persistentVolumeClaim: {claimName: registry}
        {{- end }}
        - name: certificates
          {{- if $issued }}
          secret:
            secretName: {{ quote $issued }}
            items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
              - {key: ca.crt, path: ca.crt}
          {{- else }}
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
          {{- end }}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: capacity-agent, path: token}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
