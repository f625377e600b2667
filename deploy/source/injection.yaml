# The policy that adds the sidecar. `make generate` substitutes each ${name} from sidecar.yaml.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: capacity-agent-inject
  labels: {app.kubernetes.io/name: capacity-agent}
spec:
  failurePolicy: Fail
  reinvocationPolicy: Never
  matchConstraints: ${pod_creation_constraints}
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
        ${requests}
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
        ${setting_names}.transformMapEntry(index, name, {name: string(
          variables.podAnnotations[?('capacity-agent/' + name)].or(variables.namespaceAnnotations[?('capacity-agent/' + name)]).orValue(''))})
    - name: booleanSettings
      expression: >-
        variables.settings.transformMap(name, text, text != '' && text.trim().lowerAscii() in ${boolean_values},
          text.trim().lowerAscii() in ${true_values})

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
          .map(volume, int('0' + volume.name.find('[0-9]{1,15}$$')))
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
        variables.candidateNames.filter(name, !(name in ${helper_names}))
    - name: appNames
      expression: >-
        [variables.containerNames.filter(name, !(name in ${helper_names}))
        ].map(names, size(names) > 0 ? names : variables.candidateNames)[0]
    # Each framework is a list of its name, its label, and the names that its worker's container can have (none: any name).
    - name: frameworkSelection
      expression: >-
        ${frameworks}.filter(framework, framework[1] in variables.labels).map(framework, [
          framework[0],
          variables.appNames.filter(name, size(framework) == 2 || framework.lastIndexOf(name) >= 2)[?0].orValue('')
        ])[?0].orValue(['', ''])
    - name: firstAmounts
      expression: >-
        ['cpu', 'memory'].transformMapEntry(index, resource, {resource: ['requests', 'limits'].map(field,
          variables.candidates[variables.candidateNames.indexOf(variables.appNames[0])].?resources[?field][?resource].orValue('0')
        )${to_milli_units}})
    # Omits a container that has requests, each below that of the first container and a small fraction of its size.
    - name: unlimitedNames
      expression: >-
        variables.candidates.filter(container, ['cpu', 'memory'].exists(resource,
            string(container.?resources.?limits[?resource].orValue('0')) == '0'
            && string(object.spec.?resources.?limits[?resource].orValue('0')) == '0')
          && (['cpu', 'memory'].all(resource, string(container.?resources.?requests[?resource].orValue('0')) == '0')
            || variables.firstAmounts.exists(resource, amounts, [container.?resources.?requests[?resource].orValue('0')]${to_milli_units}
              .exists(request, request > 0 && (request >= (amounts[0] > 0 ? amounts[0] : amounts[1])
                || request * ${helper_size_ratio} > amounts.max()))))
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
          !(${istio_proxy_name} in variables.candidateNames)
          || variables.candidateNames.filter(other, other != ${istio_proxy_name}).indexOf(name) != 0)[?0].orValue('')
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
        || variables.booleanSettings[?'observe'].orValue([object.spec].all(spec, ${lacks_cluster_dns}))
    - name: workerMounts
      expression: variables.worker.?volumeMounts.orValue([])
    - name: copiedExportVolume
      expression: >-
        variables.workerMounts.filter(mount, variables.copiedWorkerName != '' && mount.mountPath == '/run/capacity'
          && mount.name.startsWith('capacity-agent-export'))[?0].?name.orValue('')
    - name: exportsFiles
      expression: >-
        variables.copiedExportVolume != '' || variables.booleanSettings[?'export'].orValue(variables.isSubstratePod)
        && ![variables.worker].all(container, ${has_conflicting_mount})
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
          ).map(item, string(item.path)${encode_path}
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
            && (mount.mountPath.startsWith(${originals_directory} + '/') ? variables.copiedExportVolume != '' : !variables.observesOnly),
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
          'isMoved': dyn(mount.mountPath.startsWith(${originals_directory} + '/')),
          'exportPath': dyn(mount.mountPath.startsWith(${originals_directory} + '/')
            ? string(mount.mountPath).substring(size(${originals_directory}) + 1)
            : 'downward/' + string(indexes[0]) + '-' + string(indexes[1])),
          'volume': dyn(variables.limitVolumes[variables.limitVolumeNames.indexOf(string(mount.name))]),
          'files': dyn([string(mount.?subPath.orValue(''))${encode_path}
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
        + (size(variables.linkedMounts) == 0 ? [] : ['--export-originals=' + ${originals_directory}])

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
        ${size_patterns}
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
        ${limits}.transformMap(resource, defaultLimit,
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
        [variables.workloadKey]${lookup_counts}[?0].orValue(0)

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
        variables.nodeGroupText.substring(0, [size(variables.nodeGroupText), ${node_group_text_length}].min()).split('')
          .transformList(index, character, (${node_group_alphabet}.indexOf(character) + 2)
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
        [variables.nodeGroupKey]${lookup_counts}[?0].orValue(0)

    # The registry cannot recreate other pods once their count is recorded, so they use that of overlapping node groups.
    - name: isRecreatable
      expression: variables.controllerKind in ['ReplicaSet', 'StatefulSet']
    # The only expression that iterates over the namespace's annotations.
    - name: allNodeGroupCounts
      expression: >-
        variables.namespaceAnnotations.transformList(key, value,
          key.startsWith(${record_prefix} + 'nodes_') && value.matches(${count_pattern}), int(value))
    - name: recordedCount
      expression: >-
        variables.workloadCount > 0 ? variables.workloadCount
        : variables.nodeGroupCount > 0 || variables.isRecreatable ? variables.nodeGroupCount
        : variables.nodeGroupKey == 'nodes_all' ? (size(variables.allNodeGroupCounts) == 0 ? 0 : variables.allNodeGroupCounts.min())
        : size(variables.tolerationTokens) == 0 ? ['nodes_all']${lookup_counts}[?0].orValue(0) : 0
    - name: slotCount
      expression: >-
        ([variables.settings['workers-per-node'].trim()].filter(text, text.matches(${count_pattern})).map(text, int(text))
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
        variables.addsCap ? [dyn(${cap_constraint})]
          + (variables.workloadKey == '' || size(object.spec.?topologySpreadConstraints.orValue([])) > 0 ? [] : [dyn(${zone_constraint})])
        : variables.acceptsConstraint && variables.overcommits && size(variables.ownHostnameActions) == 0 ? [dyn(${soft_constraint})] : []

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
            value: ${originals_directory} + '/' + string(entry.exportPath)})
          // The container runtime cannot create the mount point of a nested mount inside a read-only mount.
          + variables.replacedMounts.map(entry, JSONPatch{op: 'add', path: string(entry.listPointer) + '-', value: {
            'name': dyn(variables.exportVolume), 'mountPath': entry.mount.mountPath, 'subPath': entry.exportPath,
            'readOnly': dyn(!entry.containerMounts.exists(other, other != entry.mount
              && other.mountPath.startsWith(string(entry.mount.mountPath) + (entry.mount.mountPath.endsWith('/') ? '' : '/'))))}})
          + (!variables.exportsFiles || variables.copiedExportVolume != '' ? [] :
            (has(variables.worker.volumeMounts) ? []
              : [JSONPatch{op: 'add', path: variables.workerPointer + '/volumeMounts', value: []}])
            + [JSONPatch{op: 'add', path: variables.workerPointer + '/volumeMounts/-', value: ${worker_mount}}]
            + ${export_volumes})

          // First among the init containers: a later one may read the files, take minutes, or reroute the pod's traffic.
          + ${base}
          + ${base_volumes}
          + (variables.runsOnce ? ${once} : ${continuous} + ${continuous_volumes})
          + (variables.runsOnce || variables.delaysWorker ? [] : [JSONPatch{op: 'remove', path: '/spec/initContainers/0/startupProbe'}])
          + (variables.exportsFiles ? ${export} : [])
          + variables.exportArguments.map(argument, JSONPatch{op: 'add', path: '/spec/initContainers/0/args/-', value: argument})
          + variables.linkedMounts.map(entry, JSONPatch{op: 'add', path: '/spec/initContainers/0/volumeMounts/-', value: {
            'name': entry.mount.name, 'readOnly': dyn(true), 'subPath': dyn(entry.mount.?subPath.orValue('')),
            'mountPath': dyn(${originals_directory} + '/' + string(entry.exportPath))}})
          + (variables.settings['cgroup'] == 'host' ? ${host_cgroup} + ${host_cgroup_volumes} : [])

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
