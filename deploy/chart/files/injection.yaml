# Generated from deploy/source by `make generate`. Do not edit.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: capacity-agent-inject
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  failurePolicy: Fail
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, capacity-agent]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: has-no-sidecar
      expression: >-
        !object.spec.?initContainers.orValue([]).exists(container, container.name == 'capacity-agent')
        && !object.spec.containers.exists(container, container.name == 'capacity-agent')
    # The API server's own message for a pod without containers is clearer than an error of this policy.
    - name: has-containers
      expression: size(object.spec.containers) > 0
    - name: runs-on-linux
      expression: >-
        object.spec.?os.?name.orValue('linux') == 'linux'
        && !object.spec.?nodeSelector[?'node.kubernetes.io/windows-build'].hasValue()
        && !object.spec.?securityContext.?windowsOptions.?hostProcess.orValue(false)
        && !object.spec.containers[0].?securityContext.?windowsOptions.?hostProcess.orValue(false)
        && ['kubernetes.io/os', 'beta.kubernetes.io/os'].all(key,
          object.spec.?nodeSelector[?key].orValue('linux') == 'linux')
    - name: has-no-affinity-for-another-os
      expression: >-
        object.spec.?os.?name.or(object.spec.?nodeSelector[?'kubernetes.io/os']).hasValue()
        || !object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms
          .orValue([]).exists(term, term.?matchExpressions.orValue([]).exists(rule,
            rule.key == 'node.kubernetes.io/windows-build' ? rule.operator in ['In', 'Exists']
            : rule.key in ['kubernetes.io/os', 'beta.kubernetes.io/os']
              && rule.?values.orValue([]).exists(os, (os == 'linux') == (rule.operator == 'NotIn'))))
    # The sidecar would share a pod-level limit with the worker, and under a small one either could be OOM-killed.
    # From Kubernetes 1.37, that limit defaults to the pod-level request if no container's limit is higher.
    - name: has-memory-for-the-sidecar
      expression: >-
        object.metadata.?labels[?'capacity-agent/inject'].hasValue()
        || [quantity(string(object.spec.?resources.?limits[?'memory'].or(object.spec.?resources.?requests[?'memory']).orValue('0')))
        ].all(limit, limit == quantity('0') || !limit.isLessThan(quantity('128Mi'))
          || !object.spec.?resources.?limits[?'memory'].hasValue() && object.spec.containers.exists(container,
            !container.?resources.?limits[?'memory'].hasValue() || quantity(string(container.resources.limits.memory)).isGreaterThan(limit)))
    - name: is-not-a-mirror-pod
      expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
    # A DaemonSet's pod is seldom a worker, so it needs its own label.
    - name: is-not-an-unlabeled-daemonset-pod
      expression: >-
        object.metadata.?labels[?'capacity-agent/inject'].hasValue()
        || !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet')
  variables:
    # The installation's settings. Each is a plain literal, which the chart replaces by name.
    - name: image
      expression: "'capacity-agent'"
    - name: sidecarSize
      expression: >-
        {"cpu": "5m", "memory": "64Mi"}
    - name: otlpEndpoint
      expression: "''"
    - name: otlpProtocol
      expression: "''"
    - name: logsExporter
      expression: "''"

    # The settings of the pod, with those of its namespace as defaults.
    - name: labels
      expression: object.metadata.?labels.orValue({})
    - name: podAnnotations
      expression: object.metadata.?annotations.orValue({})
    - name: namespaceAnnotations
      expression: namespaceObject.metadata.?annotations.orValue({})
    - name: settings
      expression: >-
        [
            "set-limits",
            "export",
            "export-files",
            "worker-rereads",
            "observe",
            "on-unlimited",
            "workers-per-node",
            "min-cpu",
            "min-memory",
            "otlp-endpoint",
            "otlp-protocol",
            "logs-exporter",
            "container",
            "once",
            "spread",
            "on-full",
            "cgroup",
            "sidecar-cpu",
            "sidecar-memory"
          ].transformMapEntry(index, name, {name: string(
          variables.podAnnotations[?('capacity-agent/' + name)].or(variables.namespaceAnnotations[?('capacity-agent/' + name)]).orValue(''))})
    - name: booleanSettings
      expression: >-
        variables.settings.transformMap(name, text, text != '' && text.trim().lowerAscii() in ['true', '1', 'yes', 'false', '0', 'no'],
          text.trim().lowerAscii() in ['true', '1', 'yes'])

    # `kubectl debug --copy-to --keep-init-containers=false` drops the sidecar, but keeps its volumes.
    - name: volumes
      expression: object.spec.?volumes.orValue([])
    - name: copiedWorkerName
      expression: >-
        variables.volumes.filter(volume, volume.name.startsWith('capacity-agent-podinfo'))[?0]
        .?downwardAPI.?items[?0].?resourceFieldRef.?containerName.orValue('')
    # The sidecar's volume names get a numeric suffix if the pod already uses one of them.
    - name: volumeSuffix
      expression: >-
        [variables.volumes.filter(volume, volume.name.startsWith('capacity-agent-'))
          .map(volume, int('0' + volume.name.find('[0-9]{1,15}$')))
        ].map(usedSuffixes, size(usedSuffixes) == 0 ? '' : '-' + string([usedSuffixes.max(), 1].max() + 1))[0]

    # The worker's container, selected in the same order as `audit` selects it. Each candidate is a reason and a name.
    - name: isSubstratePod
      expression: "'ate.dev/worker-pool' in variables.labels"
    - name: containerNames
      expression: object.spec.containers.map(container, string(container.name))
    # The containers that run for the pod's lifetime, with native sidecars last.
    - name: candidates
      expression: >-
        dyn(object.spec.containers)
        + dyn(object.spec.?initContainers.orValue([]).filter(container, container.?restartPolicy.orValue('') == 'Always'))
    - name: candidateNames
      expression: variables.candidates.map(container, string(container.name))
    - name: nonHelperNames
      expression: >-
        variables.candidateNames.filter(name, !(name in [
            "istio-proxy",
            "linkerd-proxy",
            "linkerd-debug",
            "airflow-xcom-sidecar",
            "queue-proxy",
            "wait",
            "sidecar-tekton-log-results",
            "helper"
          ]))
    - name: appNames
      expression: >-
        [variables.containerNames.filter(name, !(name in [
            "istio-proxy",
            "linkerd-proxy",
            "linkerd-debug",
            "airflow-xcom-sidecar",
            "queue-proxy",
            "wait",
            "sidecar-tekton-log-results",
            "helper"
          ]))
        ].map(names, size(names) > 0 ? names : variables.candidateNames)[0]
    # Each framework is a list of its name, its label, and the names that its worker's container can have (none: any name).
    - name: frameworkSelection
      expression: >-
        [
            ["substrate", "ate.dev/worker-pool", "ateom", "worker"],
            ["airflow", "airflow_version", "base"],
            ["ray", "ray.io/node-type"],
            ["spark", "spark-role", "spark-kubernetes-driver", "spark-kubernetes-executor", "executor"]
          ].filter(framework, framework[1] in variables.labels).map(framework, [
          framework[0],
          variables.appNames.filter(name, size(framework) == 2 || framework.lastIndexOf(name) >= 2)[?0].orValue('')
        ])[?0].orValue(['', ''])
    - name: firstAmounts
      expression: >-
        ['cpu', 'memory'].transformMapEntry(index, resource, {resource: ['requests', 'limits'].map(field,
          variables.candidates[variables.candidateNames.indexOf(variables.appNames[0])].?resources[?field][?resource].orValue('0')
        )
          .map(text, int([1e17, quantity(string(text)).asApproximateFloat() * 1e3].min() + 0.5))})
    # Omits a container that has requests, each below that of the first container and a small fraction of its size.
    - name: unlimitedNames
      expression: >-
        variables.candidates.filter(container, ['cpu', 'memory'].exists(resource,
            string(container.?resources.?limits[?resource].orValue('0')) == '0'
            && string(object.spec.?resources.?limits[?resource].orValue('0')) == '0')
          && (['cpu', 'memory'].all(resource, string(container.?resources.?requests[?resource].orValue('0')) == '0')
            || variables.firstAmounts.exists(resource, amounts, [container.?resources.?requests[?resource].orValue('0')]
          .map(text, int([1e17, quantity(string(text)).asApproximateFloat() * 1e3].min() + 0.5))
              .exists(request, request > 0 && (request >= (amounts[0] > 0 ? amounts[0] : amounts[1])
                || request * 10 > amounts.max()))))
        ).map(container, string(container.name))
    # A native sidecar counts only if no app container lacks a limit.
    - name: unlimitedName
      expression: >-
        [variables.appNames, variables.nonHelperNames].map(names, variables.unlimitedNames.filter(name, name in names))
          .filter(names, size(names) > 0).map(names, size(names) == 1 ? names[0] : '')[?0].orValue('')
    # Istio sets this annotation to the first container of any pod, so there it does not identify the worker.
    - name: defaultName
      expression: >-
        [string(variables.podAnnotations[?'kubectl.kubernetes.io/default-container'].orValue(''))].filter(name,
          !("istio-proxy" in variables.candidateNames)
          || variables.candidateNames.filter(other, other != "istio-proxy").indexOf(name) != 0)[?0].orValue('')
    - name: annotatedWorkerName
      expression: string(variables.podAnnotations[?'capacity-agent/container'].orValue(variables.copiedWorkerName))
    - name: workerSelection
      expression: >-
        variables.annotatedWorkerName != '' ? ['', variables.annotatedWorkerName] : [
          ['primary', string(variables.podAnnotations[?'primary_container_name'].orValue(''))],
          ['namespace', string(variables.namespaceAnnotations[?'capacity-agent/container'].orValue(''))],
          ['default', variables.defaultName],
          ['only', size(variables.candidateNames) == 1 ? variables.candidateNames[0] : '']
        ].filter(candidate, candidate[1] in variables.candidateNames)[?0].orValue(
          variables.frameworkSelection[1] != '' ? variables.frameworkSelection
          : variables.unlimitedName != '' ? ['unlimited', variables.unlimitedName] : ['first', variables.appNames[0]])
    # If the annotation names no container, the pod must stay valid, so that the sidecar reports it.
    - name: workerInitIndex
      expression: >-
        object.spec.?initContainers.orValue([]).map(container,
          container.name == variables.workerSelection[1] && container.?restartPolicy.orValue('') == 'Always').indexOf(true)
    - name: workerIndex
      expression: "variables.workerSelection[1] in variables.containerNames ? variables.containerNames.indexOf(variables.workerSelection[1]) : 0"
    - name: worker
      expression: >-
        variables.workerInitIndex < 0 ? object.spec.containers[variables.workerIndex] : object.spec.initContainers[variables.workerInitIndex]
    - name: workerPointer
      expression: >-
        variables.workerInitIndex < 0 ? '/spec/containers/' + string(variables.workerIndex)
        : '/spec/initContainers/' + string(variables.workerInitIndex)

    # How the share is delivered, and whether the worker must wait for the registry.
    - name: boundedResources
      expression: >-
        ['cpu', 'memory'].filter(resource, string(variables.worker.?resources.?limits[?resource].orValue('0')) != '0'
          || string(object.spec.?resources.?limits[?resource].orValue('0')) != '0')
    - name: sharedResources
      expression: >-
        ['cpu', 'memory'].filter(resource, !(resource in variables.boundedResources)
          && !variables.settings['on-unlimited'].matches('(^|' + resource + ' *=) *(refuse|request)'))
    - name: runsOnce
      expression: variables.booleanSettings[?'once'].orValue(object.spec.restartPolicy != 'Always')
    # A debugging copy must start, and a pod without the cluster's DNS cannot find the registry, so both only observe.
    - name: observesOnly
      expression: >-
        variables.copiedWorkerName != '' && !has(object.metadata.ownerReferences)
        && !('capacity-agent/observe' in variables.podAnnotations)
        || variables.booleanSettings[?'observe'].orValue([object.spec].all(spec, spec.?dnsPolicy.orValue('ClusterFirst') == 'Default'
          || spec.?dnsPolicy.orValue('ClusterFirst') == 'ClusterFirst' && spec.?hostNetwork.orValue(false)
          || spec.?dnsPolicy.orValue('') == 'None'
            && !spec.?dnsConfig.?searches.orValue([]).exists(domain, domain.matches('(^|[.])(svc|cluster)[.]'))))
    - name: workerMounts
      expression: variables.worker.?volumeMounts.orValue([])
    - name: copiedExportVolume
      expression: >-
        variables.workerMounts.filter(mount, variables.copiedWorkerName != '' && mount.mountPath == '/run/capacity'
          && mount.name.startsWith('capacity-agent-export'))[?0].?name.orValue('')
    - name: exportsFiles
      expression: >-
        variables.copiedExportVolume != '' || variables.booleanSettings[?'export'].orValue(variables.isSubstratePod)
        && ![variables.worker].all(container, container.?volumeMounts.orValue([]).exists(mount,
            mount.mountPath.matches('^(/var)?/run/capacity(/|$)')
            || mount.mountPath.matches('^(/var)?/run/?$') && mount.?readOnly.orValue(false))
          || container.?volumeDevices.orValue([]).exists(device, device.devicePath.matches('^/run/capacity(/|$)')))
    - name: exportVolume
      expression: "variables.copiedExportVolume != '' ? string(variables.copiedExportVolume) : 'capacity-agent-export' + variables.volumeSuffix"
    - name: setsLimits
      expression: "!(variables.settings['set-limits'].trim().lowerAscii() in ['', 'none'])"
    - name: hasFixedShare
      expression: >-
        !variables.observesOnly && size(variables.sharedResources) > 0 && (variables.setsLimits
          || variables.exportsFiles && (variables.runsOnce || !variables.booleanSettings[?'worker-rereads'].orValue(false)))
    # The downward files do not show a pod-level limit, so exporting one requires the registry.
    - name: limitedResources
      expression: >-
        variables.boundedResources.filter(resource, !variables.exportsFiles || string(variables.worker.?resources.?limits[?resource].orValue('0')) != '0')
    # The kubelet populates an optional volume late if its ConfigMap is new, so it is optional only for a fail-open worker.
    - name: isCaOptional
      expression: >-
        variables.observesOnly || size(variables.limitedResources) == 2
        || variables.runsOnce && !variables.exportsFiles && !variables.setsLimits
          && size(variables.limitedResources) + size(variables.sharedResources) == 2

    # The pod's own downward API files that show the worker's limits. Each mount of them is replaced by a subPath of the
    # export volume. Kubernetes 1.34 has no flatten() in new policies, so nested lists are joined and split again.
    - name: downwardVolumes
      expression: >-
        variables.volumes.filter(volume, variables.exportsFiles && (has(volume.downwardAPI) || has(volume.projected)))
          .map(volume, {
            'name': dyn(volume.name),
            'sources': dyn(has(volume.downwardAPI) ? dyn([volume]) : dyn(volume.projected.?sources.orValue([])))})
    # Each of `files` is /PATH=RESOURCE:DIVISOR. `itemCount` counts a source other than the downward API as one item.
    - name: limitVolumes
      expression: >-
        variables.downwardVolumes.map(volume, {
          'name': volume.name,
          'itemCount': dyn(volume.sources.map(source, int(size(source.?downwardAPI.?items.orValue([0])))).sum()),
          'files': dyn(volume.sources.map(source, source.?downwardAPI.?items.orValue([]).filter(item,
            item.?resourceFieldRef.?containerName.orValue('') == variables.worker.name
            && item.resourceFieldRef.resource in ['limits.cpu', 'limits.memory']
          ).map(item, string(item.path).split('/').filter(segment, segment != '' && segment != '.').map(segment, '/' + segment).join('')
              .replace('%', '%25').replace(',', '%2C').replace('=', '%3D').replace('$', '%24')
            + '=' + string(item.resourceFieldRef.resource).substring(size('limits.'))
            + ':' + (string(item.resourceFieldRef.?divisor.orValue('0')) == '0' ? '1' : string(item.resourceFieldRef.divisor))
          ).join(',')).join(',').split(',').filter(file, file != ''))
        }).filter(volume, size(volume.files) > 0)
    - name: limitVolumeNames
      expression: variables.limitVolumes.map(volume, string(volume.name))
    - name: allContainers
      expression: dyn(object.spec.containers) + dyn(object.spec.?initContainers.orValue([]))
    # Pairs of a container's index and a mount's index. An observed pod keeps its mounts, unless they were replaced
    # in the pod that it was copied from. A subPathExpr has no value until the container starts.
    - name: limitMountIndexes
      expression: >-
        size(variables.limitVolumes) == 0 ? [] : variables.allContainers.transformList(containerIndex, container,
          container.?volumeMounts.orValue([]).transformList(mountIndex, mount,
            mount.name in variables.limitVolumeNames && !has(mount.subPathExpr)
            && (mount.mountPath.startsWith('/capacity-agent-originals' + '/') ? variables.copiedExportVolume != '' : !variables.observesOnly),
            string(containerIndex) + '-' + string(mountIndex)).join(',')
        ).join(',').split(',').filter(pair, pair != '').map(pair, pair.split('-').map(index, int(index)))
    - name: limitMounts
      expression: >-
        variables.limitMountIndexes.map(indexes, [variables.allContainers[indexes[0]].volumeMounts[indexes[1]]].map(mount, {
          'mount': dyn(mount),
          'containerMounts': dyn(variables.allContainers[indexes[0]].volumeMounts),
          'listPointer': dyn((indexes[0] < size(object.spec.containers) ? '/spec/containers/' + string(indexes[0])
            : '/spec/initContainers/' + string(indexes[0] - size(object.spec.containers))) + '/volumeMounts/'),
          'mountIndex': dyn(string(indexes[1])),
          'isMoved': dyn(mount.mountPath.startsWith('/capacity-agent-originals' + '/')),
          'exportPath': dyn(mount.mountPath.startsWith('/capacity-agent-originals' + '/')
            ? string(mount.mountPath).substring(size('/capacity-agent-originals') + 1)
            : 'downward/' + string(indexes[0]) + '-' + string(indexes[1])),
          'volume': dyn(variables.limitVolumes[variables.limitVolumeNames.indexOf(string(mount.name))]),
          'files': dyn([string(mount.?subPath.orValue('')).split('/').filter(segment, segment != '' && segment != '.').map(segment, '/' + segment).join('')
              .replace('%', '%25').replace(',', '%2C').replace('=', '%3D').replace('$', '%24')
            ].map(prefix, variables.limitVolumes[variables.limitVolumeNames.indexOf(string(mount.name))].files
              .filter(file, file.startsWith(prefix + '/') || file.startsWith(prefix + '='))
              .map(file, string(file).substring(size(prefix))))[0])
        })[0]).filter(entry, size(entry.files) > 0)
    - name: replacedMounts
      expression: variables.limitMounts.filter(entry, !entry.isMoved)
    # The sidecar lists these directories, and links to each file that is not a limit file.
    - name: linkedMounts
      expression: >-
        variables.limitMounts.filter(entry, entry.volume.itemCount > size(entry.volume.files) && entry.files[0].startsWith('/'))
    - name: exportArguments
      expression: >-
        (size(variables.limitMounts) == 0 ? [] : ['--export-files=' + variables.limitMounts.map(entry,
          entry.files.map(file, string(entry.exportPath) + string(file)).join(',')).join(',')])
        + (size(variables.linkedMounts) == 0 ? [] : ['--export-originals=' + '/capacity-agent-originals'])

    # The sidecar's size. Pod-level resources cover it already, and a request of its own would change their defaults.
    - name: podLevelResources
      expression: >-
        ['cpu', 'memory'].filter(resource, object.spec.?resources.?requests[?resource].or(object.spec.?resources.?limits[?resource]).hasValue())
    - name: isGuaranteed
      expression: >-
        variables.allContainers.all(container,
          ['cpu', 'memory'].all(resource, resource in variables.podLevelResources || string(container.?resources.?limits[?resource].orValue('0')) != '0'
            && quantity(string(container.resources.limits[resource])) == quantity(string(container.resources.requests[resource]))))
    - name: annotatedSize
      expression: >-
        {"cpu": "^([1-9][0-9]{0,3}m|[1-9]|0[.][0-9]{0,2}[1-9]0?)$", "memory": "^([1-9][0-9]{0,3}Mi?|[1-9]Gi?)$"}
        .transformMap(resource, pattern, variables.settings['sidecar-' + resource].matches(pattern), variables.settings['sidecar-' + resource])
    - name: effectiveSize
      expression: variables.sidecarSize.transformMap(resource, amount, variables.annotatedSize[?resource].orValue(string(amount)))
    # From Kubernetes 1.37, pod-level defaults are computed after admission, so they include the sidecar. If every
    # container has a limit, the pod-level limit defaults to the greater of their sum and the pod-level request. Where the
    # request may be the greater, the sidecar's limit is 0, which counts as a limit and adds nothing to the sum.
    - name: zeroLimitResources
      expression: >-
        variables.podLevelResources.filter(resource, object.spec.?resources.?requests[?resource].hasValue()
          && !quantity(string(variables.worker.?resources.?limits[?resource].orValue('0')))
            .isGreaterThan(quantity(string(object.spec.resources.requests[resource]))))
    # There the QoS class depends on the sums alone, which can be equal although one container's request is below its limit.
    - name: guaranteedResources
      expression: >-
        ['cpu', 'memory'].filter(resource, variables.isGuaranteed || size(variables.podLevelResources) > 0 && !variables.runsOnce
          && variables.allContainers.exists(container, string(container.?resources.?limits[?resource].orValue('0')) != '0'
            && quantity(string(container.resources.limits[resource])) == quantity(string(container.resources.requests[resource]))))
    # Any other limit is at least the default, except the CPU of a Guaranteed pod, all of which is reserved on the node.
    - name: sidecarLimits
      expression: >-
        {"cpu": "100m", "memory": "96Mi"}.transformMap(resource, defaultLimit,
          variables.worker.?resources.?limits[?resource].hasValue() && !object.spec.?resources.?limits[?resource].hasValue(),
          resource in variables.zeroLimitResources ? '0'
          : resource == 'cpu' && resource in variables.annotatedSize && variables.isGuaranteed
            || quantity(variables.effectiveSize[resource]).isGreaterThan(quantity(defaultLimit)) ? variables.effectiveSize[resource] : defaultLimit)
    - name: sidecarRequests
      expression: >-
        variables.effectiveSize.transformMap(resource, amount, !(resource in variables.podLevelResources) || resource in variables.sidecarLimits,
          resource in variables.podLevelResources ? '0'
          : resource in variables.guaranteedResources ? variables.sidecarLimits[?resource].orValue(amount) : amount)

    # Nothing is delivered to a worker that has both limits and no files, so it waits only if a setting can refuse it.
    # A limit at or above the node's allocatable counts as none, but a limit that equals its request is below that.
    - name: delaysWorker
      expression: >-
        variables.exportsFiles || size(variables.boundedResources) < 2
        || variables.settings['min-cpu'] != '' || variables.settings['min-memory'] != ''
        || variables.settings['on-unlimited'] != '' && !variables.isGuaranteed

    # The sidecar's user. Only the same user and group can open /proc/PID/root, and OpenShift admits only its own range.
    - name: sharesProcessNamespace
      expression: variables.settings['cgroup'] == 'process' && !variables.runsOnce
    - name: openShiftUser
      expression: string(variables.namespaceAnnotations[?'openshift.io/sa.scc.uid-range'].orValue('')).find('^[1-9][0-9]{0,9}')
    - name: workerUser
      expression: int(variables.worker.?securityContext.?runAsUser.or(object.spec.?securityContext.?runAsUser).orValue(0))
    - name: usesWorkerUser
      expression: variables.workerUser != 0 && (variables.sharesProcessNamespace || variables.openShiftUser != '')

    # A mesh's CNI plugin redirects all traffic to a proxy that starts after the sidecar. Istio exempts its proxy's group, for DNS
    # too. Where the sidecar cannot use that group, and under Linkerd, the registry's port is exempted by annotation.
    - name: hasIstio
      expression: >-
        variables.labels[?'sidecar.istio.io/inject'].or(variables.podAnnotations[?'sidecar.istio.io/inject']).orValue(string(
          'istio.io/rev' in variables.labels || namespaceObject.metadata.?labels[?'istio.io/rev'].hasValue()
          || namespaceObject.metadata.?labels[?'istio-injection'].orValue('') == 'enabled')) == 'true'
    - name: usesIstioGroup
      expression: variables.hasIstio && !variables.usesWorkerUser && variables.openShiftUser == ''
    - name: excludedPorts
      expression: >-
        {
          ?'traffic.sidecar.istio.io/excludeOutboundPorts': !variables.hasIstio || variables.usesIstioGroup ? optional.none()
            : optional.of(string(variables.podAnnotations[?'traffic.sidecar.istio.io/excludeOutboundPorts'].orValue(''))),
          ?'config.linkerd.io/skip-outbound-ports':
            !(variables.podAnnotations[?'linkerd.io/inject'].or(variables.namespaceAnnotations[?'linkerd.io/inject']).orValue('')
              in ['enabled', 'ingress']) ? optional.none()
            : optional.of(string(variables.podAnnotations[?'config.linkerd.io/skip-outbound-ports']
              .or(variables.namespaceAnnotations[?'config.linkerd.io/skip-outbound-ports']).orValue('4567,4568')))
        }

    # The key of the workload's slot record. All ReplicaSets of a Deployment or a Rollout have the same key.
    - name: controllers
      expression: object.metadata.?ownerReferences.orValue([]).filter(owner, owner.?controller.orValue(false))
    # Empty for a custom resource, whose kind may equal a built-in one.
    - name: controllerKind
      expression: >-
        variables.controllers[?0].?apiVersion.orValue('') in ['apps/v1', 'batch/v1'] ? string(variables.controllers[0].?kind.orValue('')) : ''
    - name: controllerName
      expression: string(variables.controllers[?0].?name.orValue(''))
    - name: hashSuffix
      expression: >-
        ['pod-template-hash', 'rollouts-pod-template-hash'].map(label, '-' + string(variables.labels[?label].orValue('')))
          .filter(suffix, variables.controllerKind == 'ReplicaSet' && variables.controllerName.endsWith(suffix))[?0].orValue('')
    - name: workloadKey
      expression: >-
        variables.labels[?'capacity-agent/workload'].orValue('') != '' ? string(variables.labels['capacity-agent/workload'])
        : variables.controllerName.substring(0, size(variables.controllerName) - size(variables.hashSuffix))
          .find('[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?')
    # This count and the following ones are 0 if there is no valid record.
    - name: workloadCount
      expression: >-
        [variables.workloadKey].map(key, string(variables.namespaceAnnotations[?('slots.capacity-agent/' + key)].orValue('')))
          .filter(text, text.matches('^([1-9][0-9]{0,2}|1000)$')).map(text, int(text))[?0].orValue(0)

    # The key of the record for pods that select the same nodes. It equals the registry's compute_node_group_key.
    - name: tolerationTokens
      expression: >-
        object.spec.?tolerations.orValue([]).map(toleration, string(toleration.?key.orValue('')))
          .filter(key, !key.startsWith('node.kubernetes.io/')).map(key, 'tolerate ' + key)
    - name: nodeGroupTokens
      expression: >-
        variables.tolerationTokens
        + object.spec.?nodeSelector.orValue({}).transformList(key, value, string(key) + '=' + string(value))
        + object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([])
          .map(term, term.?matchExpressions.orValue([]).map(rule,
            string(rule.key) + ' ' + string(rule.operator) + ' ' + rule.?values.orValue([]).map(value, string(value)).join(',')
          ).join('|')).join('|').split('|').filter(token, token != '')
    # Kubernetes 1.34 has no sort() in new policies. A token's rank is its index in the sorted list.
    - name: nodeGroupTokenRanks
      expression: >-
        variables.nodeGroupTokens.transformList(index, token, int(size(variables.nodeGroupTokens.transformList(otherIndex, other,
          other < token || otherIndex < index && other == token, otherIndex))))
    - name: nodeGroupText
      expression: >-
        variables.nodeGroupTokens.transformList(rank, token, variables.nodeGroupTokens[variables.nodeGroupTokenRanks.indexOf(rank)]).join(';')
    - name: nodeGroupChecksum
      expression: >-
        variables.nodeGroupText.substring(0, [size(variables.nodeGroupText), 1024].min()).split('')
          .transformList(index, character, ('abcdefghijklmnopqrstuvwxyz0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ-_./=, ;'.indexOf(character) + 2)
            * (((index + 1) * (index + 1) * (index + 1) * 7919 + 104729) % 1000003)).sum() + size(variables.nodeGroupText)
    # Empty if it is not needed, or the pod is pinned to one node. The size limits keep the sort within CEL's cost limit.
    - name: nodeGroupKey
      expression: >-
        !variables.hasFixedShare || variables.workloadCount > 0
        || variables.controllerKind == 'DaemonSet' || object.spec.?nodeSelector[?'kubernetes.io/hostname'].hasValue()
        || size(variables.nodeGroupTokens) > 64 || variables.nodeGroupTokens.map(token, int(size(token))).sum() > 32768 ? ''
        : size(variables.nodeGroupTokens) == 0 ? 'nodes_all' : 'nodes_' + string(variables.nodeGroupChecksum)
    - name: nodeGroupCount
      expression: >-
        [variables.nodeGroupKey].map(key, string(variables.namespaceAnnotations[?('slots.capacity-agent/' + key)].orValue('')))
          .filter(text, text.matches('^([1-9][0-9]{0,2}|1000)$')).map(text, int(text))[?0].orValue(0)

    # The registry cannot recreate other pods once their count is recorded, so they use that of overlapping node groups.
    - name: isRecreatable
      expression: variables.controllerKind in ['ReplicaSet', 'StatefulSet']
    # The only expression that iterates over the namespace's annotations.
    - name: allNodeGroupCounts
      expression: >-
        variables.namespaceAnnotations.transformList(key, value,
          key.startsWith('slots.capacity-agent/' + 'nodes_') && value.matches('^([1-9][0-9]{0,2}|1000)$'), int(value))
    - name: recordedCount
      expression: >-
        variables.workloadCount > 0 ? variables.workloadCount
        : variables.nodeGroupCount > 0 || variables.isRecreatable ? variables.nodeGroupCount
        : variables.nodeGroupKey == 'nodes_all' ? (size(variables.allNodeGroupCounts) == 0 ? 0 : variables.allNodeGroupCounts.min())
        : size(variables.tolerationTokens) == 0 ? ['nodes_all'].map(key, string(variables.namespaceAnnotations[?('slots.capacity-agent/' + key)].orValue('')))
          .filter(text, text.matches('^([1-9][0-9]{0,2}|1000)$')).map(text, int(text))[?0].orValue(0) : 0
    - name: slotCount
      expression: >-
        ([variables.settings['workers-per-node'].trim()].filter(text, text.matches('^([1-9][0-9]{0,2}|1000)$')).map(text, int(text))
          + [variables.recordedCount]).max()

    # A pod may have one hard and one soft constraint for each topology key.
    - name: ownHostnameActions
      expression: >-
        object.spec.?topologySpreadConstraints.orValue([]).filter(rule, rule.?topologyKey.orValue('') == 'kubernetes.io/hostname')
          .map(rule, string(rule.?whenUnsatisfiable.orValue('')))
    - name: acceptsConstraint
      expression: >-
        variables.hasFixedShare && variables.booleanSettings[?'spread'].orValue(true)
        && !('DoNotSchedule' in variables.ownHostnameActions) && variables.slotCount > 0
    - name: overcommits
      expression: variables.settings['on-full'].trim().lowerAscii() == 'overcommit'
    # Without a record, workers-per-node is only a minimum wherever the registry can derive a count from the workload.
    - name: addsCap
      expression: >-
        variables.acceptsConstraint && !variables.overcommits
        && (variables.recordedCount > 0 || !variables.isRecreatable && !(variables.controllerKind in ['DaemonSet', 'Job']))
    # Any constraint disables the scheduler's default zone spread. It is restored only beside the cap: the scheduler scores
    # no node that lacks the key of a soft constraint, so it would disable the soft hostname spread on nodes without zones.
    - name: addedConstraints
      expression: >-
        variables.addsCap ? [dyn({
            "maxSkew": dyn(variables.slotCount),
            "minDomains": dyn(1000000),
            "topologyKey": dyn("kubernetes.io/hostname"),
            "whenUnsatisfiable": dyn("DoNotSchedule"),
            "labelSelector": dyn({
              "matchLabels": dyn({"capacity-agent/worker": "true"}),
              "matchExpressions": dyn([{"key": dyn("capacity-agent/slot"), "operator": dyn("NotIn"), "values": dyn(["false"])}])
            })
          })]
          + (variables.workloadKey == '' || size(object.spec.?topologySpreadConstraints.orValue([])) > 0 ? [] : [dyn({
            "maxSkew": dyn(5),
            "topologyKey": dyn("topology.kubernetes.io/zone"),
            "whenUnsatisfiable": dyn("ScheduleAnyway"),
            "labelSelector": dyn({'matchLabels': {'capacity-agent/workload': variables.workloadKey}})
          })])
        : variables.acceptsConstraint && variables.overcommits && size(variables.ownHostnameActions) == 0 ? [dyn({
            "maxSkew": dyn(variables.slotCount),
            "topologyKey": dyn("kubernetes.io/hostname"),
            "whenUnsatisfiable": dyn("ScheduleAnyway"),
            "labelSelector": dyn({
              "matchLabels": dyn({"capacity-agent/worker": "true"}),
              "matchExpressions": dyn([{"key": dyn("capacity-agent/slot"), "operator": dyn("NotIn"), "values": dyn(["false"])}])
            })
          })] : []

    - name: setKeys
      expression: >-
        variables.settings.map(name, 'capacity-agent/' + name)
          .filter(key, key in variables.podAnnotations || key in variables.namespaceAnnotations)
    # Pairs of key and value. A later one replaces an earlier one. The installation's protocol applies only to its endpoint.
    - name: addedAnnotations
      expression: >-
        variables.setKeys.filter(key, !(key in variables.podAnnotations))
          .map(key, [string(key), string(variables.namespaceAnnotations[key])])
        + (variables.nodeGroupKey == '' ? [] : [['capacity-agent/node-group', variables.nodeGroupKey]])
        + [['capacity-agent/container', variables.workerSelection[1]]]
        + (variables.workerSelection[0] == '' ? [] : [['capacity-agent/container-reason', variables.workerSelection[0]]])
        + (variables.observesOnly ? [['capacity-agent/observe', 'true']] : [])
        + [['capacity-agent/logs-exporter', variables.logsExporter]].filter(pair, pair[1] != '' && !(pair[0] in variables.setKeys))
        + [['capacity-agent/otlp-endpoint', variables.otlpEndpoint], ['capacity-agent/otlp-protocol', variables.otlpProtocol]]
          .filter(pair, pair[1] != '' && !(pair[0] in variables.setKeys) && !('capacity-agent/otlp-endpoint' in variables.setKeys))
        + variables.excludedPorts.transformList(key, ports, !('7510' in ports.split(',')),
          [key, ports == '' ? '7510' : ports + ',7510'])
  mutations:
    # One mutation, because the API server converts the whole pod and evaluates the variables again for each.
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          (has(object.metadata.labels) ? [] : [JSONPatch{op: 'add', path: '/metadata/labels', value: {}}])
          + (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}])
          + (has(object.spec.initContainers) ? [] : [JSONPatch{op: 'add', path: '/spec/initContainers', value: []}])
          + (has(object.spec.volumes) ? [] : [JSONPatch{op: 'add', path: '/spec/volumes', value: []}])
          + [JSONPatch{op: 'add', path: '/metadata/labels/capacity-agent~1worker', value: 'true'}]
          + variables.addedAnnotations.map(pair,
            JSONPatch{op: 'add', path: '/metadata/annotations/' + jsonpatch.escapeKey(pair[0]), value: pair[1]})

          // Mounts are patched before the sidecar is inserted, which shifts the indexes of the init containers.
          + variables.replacedMounts.map(entry, JSONPatch{op: 'replace',
            path: string(entry.listPointer) + string(entry.mountIndex) + '/mountPath',
            value: '/capacity-agent-originals' + '/' + string(entry.exportPath)})
          // The container runtime cannot create the mount point of a nested mount inside a read-only mount.
          + variables.replacedMounts.map(entry, JSONPatch{op: 'add', path: string(entry.listPointer) + '-', value: {
            'name': dyn(variables.exportVolume), 'mountPath': entry.mount.mountPath, 'subPath': entry.exportPath,
            'readOnly': dyn(!entry.containerMounts.exists(other, other != entry.mount
              && other.mountPath.startsWith(string(entry.mount.mountPath) + (entry.mount.mountPath.endsWith('/') ? '' : '/'))))}})
          + (!variables.exportsFiles || variables.copiedExportVolume != '' ? [] :
            (has(variables.worker.volumeMounts) ? []
              : [JSONPatch{op: 'add', path: variables.workerPointer + '/volumeMounts', value: []}])
            + [JSONPatch{op: 'add', path: variables.workerPointer + '/volumeMounts/-', value: {"name": dyn(variables.exportVolume), "mountPath": dyn("/run/capacity"), "readOnly": dyn(true)}}]
            + [
            JSONPatch{op: "add", path: "/spec/volumes/-", value: {"name": dyn(variables.exportVolume), "emptyDir": dyn({"medium": "Memory", "sizeLimit": "1Mi"})}}
          ])

          // First among the init containers: a later one may read the files, take minutes, or reroute the pod's traffic.
          + [
            JSONPatch{op: "add", path: "/spec/initContainers/0", value: {
              "name": dyn("capacity-agent"),
              "image": dyn(variables.image),
              "imagePullPolicy": dyn("IfNotPresent"),
              "env": dyn([
                dyn({"name": "CAPACITY_AGENT_REGISTRY", "value": "registry.capacity-agent.svc:7510"}),
                dyn({"name": "CAPACITY_AGENT_TLS_CA", "value": "/var/run/capacity-agent/ca.crt"}),
                dyn({"name": "CAPACITY_AGENT_TOKEN_FILE", "value": "/var/run/capacity-agent/token"}),
                dyn({"name": dyn("NODE_NAME"), "valueFrom": dyn({"fieldRef": {"fieldPath": "spec.nodeName"}})}),
                dyn({"name": dyn("CAPACITY_AGENT_CONTAINER"), "value": dyn(string(variables.worker.name))}),
                dyn({"name": dyn("CAPACITY_AGENT_LIMITED"), "value": dyn(variables.limitedResources.join(','))}),
                dyn({
                  "name": dyn("CAPACITY_AGENT_SET_LIMITS"),
                  "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.annotations['capacity-agent/set-limits']"}})
                }),
                dyn({
                  "name": dyn("CAPACITY_AGENT_EXPORT_FILES"),
                  "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.annotations['capacity-agent/export-files']"}})
                }),
                dyn({
                  "name": dyn("CAPACITY_AGENT_WORKER_REREADS"),
                  "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.annotations['capacity-agent/worker-rereads']"}})
                }),
                dyn({
                  "name": dyn("CAPACITY_AGENT_OBSERVE"),
                  "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.annotations['capacity-agent/observe']"}})
                }),
                dyn({
                  "name": dyn("CAPACITY_AGENT_ON_UNLIMITED"),
                  "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.annotations['capacity-agent/on-unlimited']"}})
                }),
                dyn({
                  "name": dyn("CAPACITY_AGENT_WORKERS_PER_NODE"),
                  "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.annotations['capacity-agent/workers-per-node']"}})
                }),
                dyn({
                  "name": dyn("CAPACITY_AGENT_MIN_CPU"),
                  "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.annotations['capacity-agent/min-cpu']"}})
                }),
                dyn({
                  "name": dyn("CAPACITY_AGENT_MIN_MEMORY"),
                  "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.annotations['capacity-agent/min-memory']"}})
                }),
                dyn({
                  "name": dyn("OTEL_EXPORTER_OTLP_ENDPOINT"),
                  "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.annotations['capacity-agent/otlp-endpoint']"}})
                }),
                dyn({
                  "name": dyn("OTEL_EXPORTER_OTLP_PROTOCOL"),
                  "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.annotations['capacity-agent/otlp-protocol']"}})
                }),
                dyn({
                  "name": dyn("OTEL_LOGS_EXPORTER"),
                  "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.annotations['capacity-agent/logs-exporter']"}})
                })
              ]),
              "resources": dyn({'requests': variables.sidecarRequests, 'limits': variables.sidecarLimits}),
              "securityContext": dyn({
                "runAsNonRoot": dyn(true),
                "runAsUser": dyn(65532),
                "runAsGroup": dyn(65532),
                "allowPrivilegeEscalation": dyn(false),
                "readOnlyRootFilesystem": dyn(true),
                "capabilities": dyn({"drop": ["ALL"]}),
                "seccompProfile": dyn({"type": "RuntimeDefault"})
              }),
              "terminationMessagePolicy": dyn("FallbackToLogsOnError"),
              "volumeMounts": dyn([
                dyn({
                  "name": dyn("capacity-agent-podinfo" + variables.volumeSuffix),
                  "mountPath": dyn("/etc/podinfo"),
                  "readOnly": dyn(true)
                }),
                dyn({
                  "name": dyn("capacity-agent-identity" + variables.volumeSuffix),
                  "mountPath": dyn("/var/run/capacity-agent"),
                  "readOnly": dyn(true)
                })
              ])
            }}
          ]
          + [
            JSONPatch{op: "add", path: "/spec/volumes/-", value: {
              "name": dyn("capacity-agent-podinfo" + variables.volumeSuffix),
              "downwardAPI": dyn({
                "items": [
                  dyn({
                    "path": dyn("cpu_limit_milli"),
                    "resourceFieldRef": dyn({"containerName": dyn(string(variables.worker.name)), "resource": dyn("limits.cpu"), "divisor": dyn("1m")})
                  }),
                  dyn({
                    "path": dyn("cpu_request_milli"),
                    "resourceFieldRef": dyn({"containerName": dyn(string(variables.worker.name)), "resource": dyn("requests.cpu"), "divisor": dyn("1m")})
                  }),
                  dyn({
                    "path": dyn("memory_limit_bytes"),
                    "resourceFieldRef": dyn({"containerName": dyn(string(variables.worker.name)), "resource": dyn("limits.memory"), "divisor": dyn("1")})
                  }),
                  dyn({
                    "path": dyn("memory_request_bytes"),
                    "resourceFieldRef": dyn({"containerName": dyn(string(variables.worker.name)), "resource": dyn("requests.memory"), "divisor": dyn("1")})
                  }),
                  dyn({"path": dyn("name"), "fieldRef": dyn({"fieldPath": "metadata.name"})}),
                  dyn({"path": dyn("namespace"), "fieldRef": dyn({"fieldPath": "metadata.namespace"})}),
                  dyn({"path": dyn("uid"), "fieldRef": dyn({"fieldPath": "metadata.uid"})})
                ]
              })
            }},
            JSONPatch{op: "add", path: "/spec/volumes/-", value: {
              "name": dyn("capacity-agent-identity" + variables.volumeSuffix),
              "projected": dyn({
                "sources": [
                  dyn({"serviceAccountToken": {"audience": "capacity-agent", "path": "token"}}),
                  dyn({"configMap": {"name": dyn("capacity-agent-ca"), "optional": dyn(variables.isCaOptional)}})
                ]
              })
            }}
          ]
          + (variables.runsOnce ? [JSONPatch{op: "add", path: "/spec/initContainers/0/args", value: ["run", "--once"]}] : [
            JSONPatch{op: "add", path: "/spec/initContainers/0/args", value: ["run"]},
            JSONPatch{op: "add", path: "/spec/initContainers/0/restartPolicy", value: "Always"},
            JSONPatch{op: "add", path: "/spec/initContainers/0/env/-", value: {"name": "CAPACITY_AGENT_STATUS_FILE", "value": "/var/lib/capacity-agent/status"}},
            JSONPatch{op: "add", path: "/spec/initContainers/0/env/-", value: {"name": "CAPACITY_AGENT_STATE_DIR", "value": "/var/lib/capacity-agent"}},
            JSONPatch{op: "add", path: "/spec/initContainers/0/startupProbe", value: {
              "exec": dyn({
                "command": [
                  "sh",
                  "-c",
                  "status=starting; polls=0; while [ ! -e \"$0\" ] || read -r status <\"$0\"; [ \"${status%%:*}\" = starting ] && [ $polls -lt 600 ]; do sleep 0.1; polls=$((polls + 1)); done; printf %s \"$status\"; [ \"$status\" = ready ]",
                  "/var/lib/capacity-agent/status"
                ]
              }),
              "periodSeconds": dyn(1),
              "timeoutSeconds": dyn(90),
              "failureThreshold": dyn(86400)
            }},
            JSONPatch{op: "add", path: "/spec/initContainers/0/volumeMounts/-", value: {"name": "capacity-agent-state" + variables.volumeSuffix, "mountPath": "/var/lib/capacity-agent"}}
          ] + [
            JSONPatch{op: "add", path: "/spec/volumes/-", value: {
              "name": dyn("capacity-agent-state" + variables.volumeSuffix),
              "emptyDir": dyn({"medium": "Memory", "sizeLimit": "1Mi"})
            }}
          ])
          + (variables.runsOnce || variables.delaysWorker ? [] : [JSONPatch{op: 'remove', path: '/spec/initContainers/0/startupProbe'}])
          + (variables.exportsFiles ? [
            JSONPatch{op: "add", path: "/spec/initContainers/0/env/-", value: {"name": "CAPACITY_AGENT_EXPORT", "value": "/run/capacity"}},
            JSONPatch{op: "add", path: "/spec/initContainers/0/volumeMounts/-", value: {"name": variables.exportVolume, "mountPath": "/run/capacity"}}
          ] : [])
          + variables.exportArguments.map(argument, JSONPatch{op: 'add', path: '/spec/initContainers/0/args/-', value: argument})
          + variables.linkedMounts.map(entry, JSONPatch{op: 'add', path: '/spec/initContainers/0/volumeMounts/-', value: {
            'name': entry.mount.name, 'readOnly': dyn(true), 'subPath': dyn(entry.mount.?subPath.orValue('')),
            'mountPath': dyn('/capacity-agent-originals' + '/' + string(entry.exportPath))}})
          + (variables.settings['cgroup'] == 'host' ? [
            JSONPatch{op: "add", path: "/spec/initContainers/0/env/-", value: {"name": "CAPACITY_AGENT_HOST_CGROUP", "value": "/host/cgroup"}},
            JSONPatch{op: "add", path: "/spec/initContainers/0/volumeMounts/-", value: {
              "name": dyn("capacity-agent-cgroup" + variables.volumeSuffix),
              "mountPath": dyn("/host/cgroup"),
              "readOnly": dyn(true)
            }}
          ] + [
            JSONPatch{op: "add", path: "/spec/volumes/-", value: {
              "name": dyn("capacity-agent-cgroup" + variables.volumeSuffix),
              "hostPath": dyn({"path": "/sys/fs/cgroup", "type": "Directory"})
            }}
          ] : [])

          // A pod in the host's process namespace sees the worker already, and may not set shareProcessNamespace.
          + (!variables.sharesProcessNamespace || object.spec.?hostPID.orValue(false) ? []
            : [JSONPatch{op: 'add', path: '/spec/shareProcessNamespace', value: true}])
          + (variables.usesWorkerUser ? {'runAsUser': variables.workerUser, 'runAsGroup': int(
              variables.worker.?securityContext.?runAsGroup.or(object.spec.?securityContext.?runAsGroup).orValue(0))}
            : variables.openShiftUser != '' ? {'runAsUser': int(variables.openShiftUser)}
            : variables.usesIstioGroup ? {'runAsGroup': 1337} : {}
          ).transformList(key, id, JSONPatch{op: 'add', path: '/spec/initContainers/0/securityContext/' + key, value: id})
          // OpenShift's `anyuid` allows no seccomp profile, and its stricter constraints set one for the whole pod.
          + (variables.openShiftUser == '' || variables.worker.?securityContext.?seccompProfile.hasValue() ? []
            : [JSONPatch{op: 'remove', path: '/spec/initContainers/0/securityContext/seccompProfile'}])

          + (variables.workloadKey == '' ? []
            : [JSONPatch{op: 'add', path: '/metadata/labels/capacity-agent~1workload', value: variables.workloadKey}])
          // The cap counts each worker without this label, and so also those that kustomize or version 0.2.0 injected.
          + (!variables.hasFixedShare ? [JSONPatch{op: 'add', path: '/metadata/labels/capacity-agent~1slot', value: 'false'}]
            : 'capacity-agent/slot' in variables.labels ? [JSONPatch{op: 'remove', path: '/metadata/labels/capacity-agent~1slot'}] : [])
          + (has(object.spec.topologySpreadConstraints) || size(variables.addedConstraints) == 0 ? []
            : [JSONPatch{op: 'add', path: '/spec/topologySpreadConstraints', value: []}])
          + variables.addedConstraints.map(constraint, JSONPatch{op: 'add', path: '/spec/topologySpreadConstraints/-', value: constraint})
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: capacity-agent-inject-pods
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  policyName: capacity-agent-inject
  matchResources:
    objectSelector:
      matchLabels: {capacity-agent/inject: "true"}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: capacity-agent-inject-namespaces
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  policyName: capacity-agent-inject
  matchResources:
    namespaceSelector:
      matchLabels: {capacity-agent/inject: "true"}
    # A pod's own label wins, so "false" opts out.
    objectSelector:
      matchExpressions:
        - {key: capacity-agent/inject, operator: DoesNotExist}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: capacity-agent-fit
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  failurePolicy: Ignore
  # Policies run in no fixed order, so this one is reinvoked after the sidecar has been added.
  reinvocationPolicy: IfNeeded
  paramKind: {apiVersion: v1, kind: LimitRange}
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, capacity-agent]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  variables:
    - name: sidecarIndex
      expression: object.spec.?initContainers.orValue([]).map(container, string(container.name)).indexOf('capacity-agent')
    - name: sidecar
      expression: object.spec.initContainers[variables.sidecarIndex]
    - name: containerRanges
      expression: params.spec.?limits.orValue([]).filter(item, item.type == 'Container')
    - name: quantities
      expression: >-
        {
          'request': dyn(variables.sidecar.?resources.?requests.orValue({})),
          'limit': dyn(variables.sidecar.?resources.?limits.orValue({})),
          'podRequest': dyn(object.spec.?resources.?requests.orValue({})),
          'podLimit': dyn(object.spec.?resources.?limits.orValue({})),
          'min': dyn(variables.containerRanges[0].?min.orValue({})),
          'max': dyn(variables.containerRanges[0].?max.orValue({})),
          'ratio': dyn(variables.containerRanges[0].?maxLimitRequestRatio.orValue({})),
          'defaultRequest': dyn(variables.containerRanges[0].?defaultRequest.orValue({})),
          'defaultLimit': dyn(variables.containerRanges[0].?default.orValue({})),
          'sidecarDefaultRequest': dyn({"cpu": "5m", "memory": "64Mi"}),
          'sidecarDefaultLimit': dyn({"cpu": "100m", "memory": "96Mi"})
        }
    # For each resource, the quantities that are set, as integers: millicores, bytes, and the ratio in thousandths.
    - name: amounts
      expression: >-
        ['cpu', 'memory'].transformMapEntry(index, resource, {resource:
          variables.quantities.transformMap(name, resourceList, resource in resourceList,
            int([1e15, quantity(string(resourceList[resource])).asApproximateFloat()
              * (resource == 'cpu' || name == 'ratio' ? 1e3 : 1.0)].min() + 0.5))})
    - name: podLevelResources
      expression: >-
        variables.amounts.filter(resource,
          'podRequest' in variables.amounts[resource] || 'podLimit' in variables.amounts[resource])

    # The requests and limits of the other containers, for each pod-level resource, aggregated as the API server does.
    - name: otherContainers
      expression: >-
        (dyn(object.spec.initContainers.filter(container, container.name != 'capacity-agent')) + dyn(object.spec.containers))
    - name: exitsBeforeWorker
      expression: >-
        variables.otherContainers.transformList(index, container,
          index < size(object.spec.initContainers) - 1 && !has(container.restartPolicy))
    - name: otherAmounts
      expression: >-
        variables.podLevelResources.transformMapEntry(index, resource, {resource:
          {'request': 'requests', 'limit': 'limits'}.transformMap(kind, field, variables.otherContainers.map(container,
            int([1e15, quantity(string(container.?resources[?field][?resource].orValue('0'))).asApproximateFloat()
              * (resource == 'cpu' ? 1e3 : 1.0)].min() + 0.5)))})
    # The peak is either all long-running containers, or an init container with the native sidecars that precede it.
    - name: otherTotals
      expression: >-
        variables.otherAmounts.transformMap(resource, amountsByKind, amountsByKind.transformMap(kind, amounts,
          amounts.transformList(index, amount, variables.exitsBeforeWorker[index] || index == size(amounts) - 1,
            amount + amounts.transformList(earlierIndex, earlierAmount,
              earlierIndex < index && !variables.exitsBeforeWorker[earlierIndex], earlierAmount).sum()).max()))
    # From Kubernetes 1.37, the pod-level limit of these resources defaults to the pod-level request, which can make the
    # pod Guaranteed. The sidecar's limit must not raise that default.
    - name: requestBoundResources
      expression: >-
        variables.podLevelResources.filter(resource, !('podLimit' in variables.amounts[resource])
          && variables.otherTotals[resource].limit > 0
          && variables.otherTotals[resource].limit <= variables.amounts[resource].podRequest)

    # The namespace's defaults may exceed the pod-level resources, so the first LimitRange resets the sidecar's values.
    # It annotates the pod, so that the next LimitRange keeps the result.
    - name: resetsDefaults
      expression: size(variables.podLevelResources) > 0 && !object.metadata.?annotations[?'capacity-agent/fitted'].hasValue()
    - name: initialAmounts
      expression: >-
        variables.amounts.transformMap(resource, amount,
          !(resource in variables.podLevelResources) ? {?'request': amount.?request, ?'limit': amount.?limit} : {
            ?'request': ['request', 'defaultRequest', 'ratio'].exists(name, name in amount)
              ? optional.of(variables.resetsDefaults ? 0 : amount.?request.orValue(0)) : optional.none(),
            ?'limit': !['limit', 'defaultLimit', 'ratio'].exists(name, name in amount) ? optional.none()
              : amount.?limit.orValue(0) > 0 && !variables.resetsDefaults ? amount.?limit
              : resource in variables.requestBoundResources && amount.?min.orValue(0) == 0 && !('ratio' in amount)
                ? optional.of(0)
              : optional.of(amount.sidecarDefaultLimit)})
    # A sidecar with less memory than its default request would be OOM-killed, so a lower maximum rejects the pod.
    # Under a ratio the request follows the limit, so the limit may not exceed the pod-level request.
    - name: limits
      expression: >-
        variables.amounts.transformMap(resource, amount, 'limit' in variables.initialAmounts[resource], [
          [variables.initialAmounts[resource].limit, amount.?min.orValue(0)].max(),
          [
            [
              amount.?max.orValue(1000000000000000),
              'ratio' in amount || resource in variables.requestBoundResources
                ? amount.?podRequest.orValue(1000000000000000) : 1000000000000000
            ].min(),
            resource == 'memory' ? amount.sidecarDefaultRequest : 0
          ].max(),
          amount.?podLimit.orValue(1000000000000000)].min())
    # A request that equalled its limit still does, so a Guaranteed pod stays Guaranteed.
    - name: requests
      expression: >-
        variables.amounts.transformMap(resource, amount, 'request' in variables.initialAmounts[resource],
          variables.initialAmounts[resource].?request == variables.initialAmounts[resource].?limit
          ? variables.limits[resource] : [
            [variables.initialAmounts[resource].request, amount.?min.orValue(0),
              'ratio' in amount ? variables.limits[?resource].orValue(0) * 1000 / amount.ratio + 1 : 0].max(),
            variables.limits[?resource].orValue(1000000000000000)].min())
    - name: changedQuantities
      expression: >-
        {'request': variables.requests, 'limit': variables.limits}.transformMap(kind, amounts,
          amounts.transformMap(resource, amount, optional.of(amount) != variables.amounts[resource][?kind],
            resource == 'cpu' ? string(amount) + 'm'
            : amount % 1048576 == 0 ? string(amount / 1048576) + 'Mi' : string(amount)))
    # A native sidecar adds to the pod's totals. If that would exceed the pod-level resources or change the QoS class, it
    # becomes a plain init container. From Kubernetes 1.37, a missing pod-level request defaults to the total.
    - name: convertsToOnce
      expression: >-
        has(variables.sidecar.restartPolicy) && variables.podLevelResources.exists(resource,
          variables.requests[?resource].orValue(0) > 0
          && variables.requests[resource] + variables.otherTotals[resource].request
            > variables.amounts[resource].?podRequest.orValue(variables.amounts[resource].?podLimit.orValue(0) - 1)
          || resource in variables.requestBoundResources
          && variables.limits[?resource].orValue(0) + variables.otherTotals[resource].limit
            > variables.amounts[resource].podRequest)
    - name: sidecarPointer
      expression: "'/spec/initContainers/' + string(variables.sidecarIndex)"
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          variables.sidecarIndex < 0 || size(variables.containerRanges) == 0 ? [] :
          ['request', 'limit'].filter(kind, size(variables.changedQuantities[kind]) > 0 && size(variables.quantities[kind]) == 0)
            .map(kind, JSONPatch{op: 'add', path: variables.sidecarPointer + '/resources/' + kind + 's', value: {}})
          + variables.changedQuantities.request.transformList(resource, text,
            JSONPatch{op: 'add', path: variables.sidecarPointer + '/resources/requests/' + resource, value: text})
          + variables.changedQuantities.limit.transformList(resource, text,
            JSONPatch{op: 'add', path: variables.sidecarPointer + '/resources/limits/' + resource, value: text})
          + (!variables.convertsToOnce ? [] : [
            JSONPatch{op: 'remove', path: variables.sidecarPointer + '/restartPolicy'},
            JSONPatch{op: 'add', path: variables.sidecarPointer + '/args/-', value: '--once'}])
          + (!variables.convertsToOnce || !has(variables.sidecar.startupProbe) ? []
            : [JSONPatch{op: 'remove', path: variables.sidecarPointer + '/startupProbe'}])
          + (!variables.resetsDefaults ? [] :
            (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}])
            + [JSONPatch{op: 'add', path: '/metadata/annotations/capacity-agent~1fitted', value: 'true'}])
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: capacity-agent-fit
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  policyName: capacity-agent-fit
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: capacity-agent-copies
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, capacity-agent]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    # The API server itself may have put a node's topology labels on the pod.
    - name: is-a-copy
      expression: >-
        !has(object.metadata.ownerReferences)
        && object.metadata.?labels.orValue({}).all(key, key.startsWith('topology.kubernetes.io/'))
        && object.spec.?initContainers.orValue([]).exists(container, container.name == 'capacity-agent')
        && object.spec.?volumes.orValue([]).exists(volume, volume.name.startsWith('capacity-agent-identity'))
  mutations:
    # The registry's NetworkPolicy admits the worker label. In observe mode the copy takes no slot, so it starts on a full node.
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          (has(object.metadata.labels) ? [] : [JSONPatch{op: 'add', path: '/metadata/labels', value: {}}])
          + (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}])
          + [JSONPatch{op: 'add', path: '/metadata/labels/capacity-agent~1worker', value: 'true'},
            JSONPatch{op: 'add', path: '/metadata/labels/capacity-agent~1slot', value: 'false'},
            JSONPatch{op: 'add', path: '/metadata/annotations/capacity-agent~1observe', value: 'true'}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: capacity-agent-copies
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  policyName: capacity-agent-copies
  matchResources:
    objectSelector:
      matchExpressions:
        - {key: capacity-agent/worker, operator: DoesNotExist}
---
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
        {
            "capacity-agent/set-limits": ["^(cpu|memory|cpu, *memory|memory, *cpu|none)$", "cpu, memory, cpu,memory or none"],
            "capacity-agent/export": ["^(true|false)$", "\"true\" or \"false\""],
            "capacity-agent/export-files": ["^[^,=]+=(cpu|memory):[0-9]+[A-Za-z]*(,[^,=]+=(cpu|memory):[0-9]+[A-Za-z]*)*$", "a list like limits/cpu=cpu:1m,limits/memory=memory:1Mi"],
            "capacity-agent/worker-rereads": ["^(true|false)$", "\"true\" or \"false\""],
            "capacity-agent/observe": ["^(true|false)$", "\"true\" or \"false\""],
            "capacity-agent/on-unlimited": ["^(divide|refuse|request|(cpu|memory)=(divide|refuse|request)(, *(cpu|memory)=(divide|refuse|request))?)$", "divide, refuse, request, or a pair like cpu=divide,memory=refuse"],
            "capacity-agent/workers-per-node": ["^([1-9][0-9]{0,2}|1000)$", "an integer from 1 to 1000"],
            "capacity-agent/min-cpu": ["^[0-9]*[.]?[0-9]+m?$", "a quantity like 250m"],
            "capacity-agent/min-memory": ["^[0-9]*[.]?[0-9]+([kMGTPE]|[KMGTPE]i|e[0-9]+)?$", "a quantity like 512Mi or 1Gi"],
            "capacity-agent/otlp-endpoint": ["^https?://[^ /]+(/[^ ]*)?$", "a URL like http://collector:4317, because the exporter uses TLS unless the scheme is http"],
            "capacity-agent/otlp-protocol": ["^(grpc|http/protobuf)$", "grpc or http/protobuf"],
            "capacity-agent/logs-exporter": ["^(otlp|none)$", "otlp or none"],
            "capacity-agent/container": ["^.*$", "a container's name"],
            "capacity-agent/once": ["^(true|false)$", "\"true\" or \"false\""],
            "capacity-agent/spread": ["^(true|false)$", "\"true\" or \"false\""],
            "capacity-agent/on-full": ["^(wait|overcommit)$", "wait or overcommit"],
            "capacity-agent/cgroup": ["^(process|host)$", "process or host"],
            "capacity-agent/sidecar-cpu": ["^([1-9][0-9]{0,3}m|[1-9]|0[.][0-9]{0,2}[1-9]0?)$", "a quantity from 1m to 9"],
            "capacity-agent/sidecar-memory": ["^([1-9][0-9]{0,3}Mi?|[1-9]Gi?)$", "an integer of Mi or Gi like 128Mi"],
            "capacity-agent/container-reason": ["", ""],
            "capacity-agent/fitted": ["", ""],
            "capacity-agent/node-group": ["", ""]
          }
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
        variables.annotations.filter(key, key.matches('(?i)^capacity[-_.]?agents?([.][^/]*)?/') && !(key in variables.annotationFormats)).map(key, string(key))
    - name: unknownLabels
      expression: >-
        variables.labels.filter(key, key.matches('(?i)^capacity[-_.]?agents?([.][^/]*)?/') && !(key in [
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
          key.startsWith('slots.capacity-agent/') && !variables.annotations[key].matches('^([1-9][0-9]{0,2}|1000)$')).map(key, string(key))
  validations:
    - expression: size(variables.invalidRecords) == 0
      messageExpression: >-
        'the annotation ' + variables.invalidRecords.transformList(index, key, index < 10, key).join(', ')
        + ' must be an integer from 1 to 1000, the slots per node. It is ignored until you correct or remove it.'
    - expression: size(variables.unknownAnnotations) == 0
      messageExpression: >-
        'unknown annotation ' + variables.unknownAnnotations.join(', ') + '. ' + "After capacity-agent/ comes one of: set-limits, export, export-files, worker-rereads, observe, on-unlimited, workers-per-node, min-cpu, min-memory, otlp-endpoint, otlp-protocol, logs-exporter, container, once, spread, on-full, cgroup, sidecar-cpu, sidecar-memory."
    - expression: size(variables.unknownLabels) == 0
      messageExpression: >-
        'unknown label ' + variables.unknownLabels.join(', ')
        + '. The label that adds the sidecar is capacity-agent/inject, and its settings are annotations.'
    - expression: size(variables.invalidValueMessages) == 0
      messageExpression: variables.invalidValueMessages.join('; ') + '.'
    - expression: >-
        !variables.annotations[?'capacity-agent/otlp-endpoint'].orValue('')
          .matches(variables.otlpProtocol == 'http/protobuf' ? ':4317(/|$)' : ':4318(/|$)')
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
        || ![variables.template.spec].all(spec, spec.?dnsPolicy.orValue('ClusterFirst') == 'Default'
          || spec.?dnsPolicy.orValue('ClusterFirst') == 'ClusterFirst' && spec.?hostNetwork.orValue(false)
          || spec.?dnsPolicy.orValue('') == 'None'
            && !spec.?dnsConfig.?searches.orValue([]).exists(domain, domain.matches('(^|[.])(svc|cluster)[.]')))
      message: >-
        this pod lacks the cluster's DNS, so its sidecar cannot find the registry and the worker is not protected.
        Set dnsPolicy to ClusterFirstWithHostNet.
    - expression: >-
        !variables.hasSidecar
        || variables.annotations[?'capacity-agent/export'].or(variables.namespaceAnnotations[?'capacity-agent/export']).orValue('') != 'true'
        || !variables.containers.exists(container, (variables.annotatedWorkerName == '' || variables.annotatedWorkerName == container.name)
          && !container.?volumeMounts.orValue([]).exists(mount, mount.name.startsWith('capacity-agent-export'))
          && (container.?volumeMounts.orValue([]).exists(mount,
            mount.mountPath.matches('^(/var)?/run/capacity(/|$)')
            || mount.mountPath.matches('^(/var)?/run/?$') && mount.?readOnly.orValue(false))
          || container.?volumeDevices.orValue([]).exists(device, device.devicePath.matches('^/run/capacity(/|$)'))))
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
