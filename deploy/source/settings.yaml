# The policy that warns of unknown, invalid or misplaced settings. It denies nothing, and its messages quote no value.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: capacity-agent-settings
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [namespaces, replicationcontrollers]}
      - apiGroups: [apps]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [deployments, statefulsets, daemonsets, replicasets]
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
      - {apiGroups: [ate.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [workerpools]}
  matchConditions:
    # The owner has been validated already, and its controller would discard the warning.
    - name: is-not-owned-by-a-validated-workload
      expression: >-
        !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.apiVersion in ['apps/v1', 'batch/v1'])
  variables:
    # For each annotation, the pattern of its values and a description of them.
    - name: annotationFormats
      expression: >-
        ${annotation_formats}
    - name: kind
      expression: request.kind.kind
    # dyn() because each kind has only some of these fields.
    - name: template
      expression: >-
        variables.kind in ['Pod', 'Namespace'] ? dyn(object)
        : variables.kind == 'CronJob' ? dyn(object).spec.jobTemplate.spec.template
        : dyn(object).spec.?template.orValue({})
    # A WorkerPool's template has labels and annotations, but no `metadata` and no pod `spec`.
    - name: templateMetadata
      expression: "variables.kind == 'WorkerPool' ? variables.template : variables.template.?metadata.orValue({})"
    - name: labels
      expression: variables.templateMetadata.?labels.orValue({})
    - name: annotations
      expression: variables.templateMetadata.?annotations.orValue({})
    - name: unknownAnnotations
      expression: >-
        variables.annotations.filter(key, key.matches(${prefix_pattern}) && !(key in variables.annotationFormats)).map(key, string(key))
    - name: unknownLabels
      expression: >-
        variables.labels.filter(key, key.matches(${prefix_pattern}) && !(key in [
          'capacity-agent/inject', 'capacity-agent/worker', 'capacity-agent/workload', 'capacity-agent/slot', 'capacity-agent/client'
        ])).map(key, string(key))
    - name: invalidValueMessages
      expression: >-
        variables.annotations.filter(key, key in variables.annotationFormats && variables.annotations[key] != ''
          && !variables.annotations[key].matches(variables.annotationFormats[key][0]))
          .map(key, 'the annotation ' + string(key) + ' must be ' + variables.annotationFormats[key][1])
        + ['capacity-agent/inject', 'capacity-agent/worker'].filter(key,
          !(variables.labels[?key].orValue('true') in ['true', 'false']))
          .map(key, 'the label ' + key + ' must be "true" or "false"')
    - name: misplacedKeys
      expression: >-
        dyn(object).metadata.?annotations.orValue({}).filter(key, key in variables.annotationFormats && !(key in variables.annotations))
          .map(key, string(key))
        + ['capacity-agent/inject'].filter(key, dyn(object).metadata.?labels[?key].hasValue() && !(key in variables.labels))
    - name: containers
      expression: >-
        dyn(variables.template.?spec.?containers.orValue([]))
        + dyn(variables.template.?spec.?initContainers.orValue([]).filter(container, has(container.restartPolicy)))
    - name: annotatedWorkerName
      expression: variables.annotations[?'capacity-agent/container'].orValue('')
    - name: hasSidecar
      expression: >-
        !(variables.kind in ['Namespace', 'WorkerPool']) && (
          variables.template.?spec.?initContainers.orValue([]).exists(container, container.name == 'capacity-agent')
          || variables.kind != 'Pod' && variables.labels[?'capacity-agent/inject'].orValue(variables.kind == 'DaemonSet' ? ''
            : namespaceObject.metadata.?labels[?'capacity-agent/inject'].orValue('')) == 'true')
    - name: namespaceAnnotations
      expression: namespaceObject.metadata.?annotations.orValue({})
    - name: otlpProtocol
      expression: >-
        variables.annotations[?'capacity-agent/otlp-protocol'].orValue(
          variables.kind == 'Namespace' ? '' : variables.namespaceAnnotations[?'capacity-agent/otlp-protocol'].orValue(''))
    - name: invalidRecords
      expression: >-
        variables.kind != 'Namespace' ? [] : variables.annotations.filter(key,
          key.startsWith(${record_prefix}) && !variables.annotations[key].matches(${count_pattern})).map(key, string(key))
  validations:
    - expression: size(variables.invalidRecords) == 0
      messageExpression: >-
        'the annotation ' + variables.invalidRecords.transformList(index, key, index < 10, key).join(', ')
        + ' must be an integer from 1 to 1000, the slots per node. It is ignored until you correct or remove it.'
    - expression: size(variables.unknownAnnotations) == 0
      messageExpression: >-
        'unknown annotation ' + variables.unknownAnnotations.join(', ') + '. ' + ${known_annotations}
    - expression: size(variables.unknownLabels) == 0
      messageExpression: >-
        'unknown label ' + variables.unknownLabels.join(', ')
        + '. The label that adds the sidecar is capacity-agent/inject, and its settings are annotations.'
    - expression: size(variables.invalidValueMessages) == 0
      messageExpression: variables.invalidValueMessages.join('; ') + '.'
    - expression: >-
        !variables.annotations[?'capacity-agent/otlp-endpoint'].orValue('')
          .matches(variables.otlpProtocol == 'http/protobuf' ? ':4317(/|$$)' : ':4318(/|$$)')
      message: >-
        the port of capacity-agent/otlp-endpoint does not match capacity-agent/otlp-protocol.
        Collectors serve grpc, the default, on port 4317, and http/protobuf on port 4318.
    - expression: size(variables.misplacedKeys) == 0
      messageExpression: >-
        variables.misplacedKeys.join(', ') + ' has no effect on the ' + variables.kind + ' itself. Put it on the pod template.'
    - expression: >-
        variables.kind in ['Namespace', 'WorkerPool'] || variables.annotatedWorkerName == ''
        || variables.containers.exists(container, container.name == variables.annotatedWorkerName)
      messageExpression: >-
        'the annotation capacity-agent/container must be one of: '
        + variables.containers.map(container, string(container.name)).filter(name, name != 'capacity-agent').join(', ') + '.'
    - expression: >-
        !variables.hasSidecar
        || variables.annotations[?'capacity-agent/observe'].or(variables.namespaceAnnotations[?'capacity-agent/observe']).orValue('') == 'false'
        || ![variables.template.spec].all(spec, ${lacks_cluster_dns})
      message: >-
        this pod lacks the cluster's DNS, so its sidecar cannot find the registry and the worker is not protected.
        Set dnsPolicy to ClusterFirstWithHostNet.
    - expression: >-
        !variables.hasSidecar
        || variables.annotations[?'capacity-agent/export'].or(variables.namespaceAnnotations[?'capacity-agent/export']).orValue('') != 'true'
        || !variables.containers.exists(container, (variables.annotatedWorkerName == '' || variables.annotatedWorkerName == container.name)
          && !container.?volumeMounts.orValue([]).exists(mount, mount.name.startsWith('capacity-agent-export'))
          && (${has_conflicting_mount}))
      message: a volume mount of the worker conflicts with /run/capacity, so capacity-agent/export delivers no files.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: capacity-agent-settings
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  policyName: capacity-agent-settings
  validationActions: [Warn]
