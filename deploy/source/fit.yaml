# The policy that fits the sidecar into a namespace's LimitRanges. It runs once for each LimitRange.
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
  matchConstraints: ${pod_creation_constraints}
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
          'sidecarDefaultRequest': dyn(${requests}),
          'sidecarDefaultLimit': dyn(${limits})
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
              amount.?max.orValue(${no_maximum}),
              'ratio' in amount || resource in variables.requestBoundResources
                ? amount.?podRequest.orValue(${no_maximum}) : ${no_maximum}
            ].min(),
            resource == 'memory' ? amount.sidecarDefaultRequest : 0
          ].max(),
          amount.?podLimit.orValue(${no_maximum})].min())
    # A request that equalled its limit still does, so a Guaranteed pod stays Guaranteed.
    - name: requests
      expression: >-
        variables.amounts.transformMap(resource, amount, 'request' in variables.initialAmounts[resource],
          variables.initialAmounts[resource].?request == variables.initialAmounts[resource].?limit
          ? variables.limits[resource] : [
            [variables.initialAmounts[resource].request, amount.?min.orValue(0),
              'ratio' in amount ? variables.limits[?resource].orValue(0) * 1000 / amount.ratio + 1 : 0].max(),
            variables.limits[?resource].orValue(${no_maximum})].min())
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
