{{- if .Values.injection.enabled }}
{{- $api := print "admissionregistration.k8s.io/" .Values.injection.apiVersion }}

{{- /* Helm lists kinds only when it is connected to a cluster. This block renders nothing, and only explains a failure. */}}
{{- $served := .Capabilities.APIVersions }}
{{- if and ($served.Has "v1/Pod") (not ($served.Has (print $api "/MutatingAdmissionPolicy"))) }}
{{- if and .Release.IsUpgrade (eq .Values.injection.apiVersion "v1beta1") }}
{{- fail "this cluster does not serve MutatingAdmissionPolicy as v1beta1: see docs/operations.md#from-v1beta1-to-v1" }}
{{- end }}
{{- range list "v1" "v1beta1" }}
{{- if $served.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}
{{- fail (printf "this cluster serves MutatingAdmissionPolicy as %s: add --set injection.apiVersion=%s" . .) }}
{{- end }}
{{- end }}
{{- fail "this cluster has no MutatingAdmissionPolicy: add --set injection.enabled=false, and add the sidecar with kustomize" }}
{{- end }}

{{- $literals := dict "image" (.Values.sidecar.image | default .Values.image | squote) "otlpEndpoint" (squote .Values.otlp.endpoint) }}
{{- $_ := set $literals "otlpProtocol" (.Values.otlp.protocol | default "" | squote) }}
{{- $_ := set $literals "logsExporter" (.Values.otlp.logs | default false | ternary "otlp" "" | squote) }}
{{- range .Files.Get "files/injection.yaml" | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- if hasPrefix "Mutating" $object.kind }}
{{- $_ := set $object "apiVersion" $api }}
{{- range $object.spec.variables }}
{{- if hasKey $literals .name }}
{{- $_ := set . "expression" (get $literals .name) }}
{{- else if and (eq .name "sidecarSize") $.Values.sidecar.requests }}
{{- $_ := set . "expression" (mergeOverwrite (fromYaml .expression) $.Values.sidecar.requests | toJson) }}
{{- end }}
{{- end }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
