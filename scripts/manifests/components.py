"""The kustomize components. A patch is a dict for a strategic merge, or a list for a JSON patch."""

from typing import NamedTuple

from scripts.manifests.source import WORKER_LABEL, build_pod_spec, dump_yaml, render_component, substitute_placeholders

WORKER_PLACEHOLDER = "$worker"
RESOURCES = ("cpu", "memory")
DEFAULT_MAX_PODS_PER_NODE = 110  # The kubelet's maxPods.
# The kinds that a patch selects, the JSON pointer of their pod template, and their part of sidecar.yaml.
WORKLOADS = [
    ("Deployment|StatefulSet|DaemonSet|ReplicaSet", "/spec/template", "continuous"),
    ("Job", "/spec/template", "once"),
    ("CronJob", "/spec/jobTemplate/spec/template", "once"),
]
# The conditions that a patch can depend on. Each is true if a map in a copy of the pod template matches a selector.
CONDITIONS = {
    "pod/metadata/annotations": {
        "observe": "capacity-agent/observe=true",
        "set-limits": "capacity-agent/set-limits",
        "sets-none": "capacity-agent/set-limits=none",
        "custom-policy": "capacity-agent/on-unlimited,capacity-agent/on-unlimited!=divide",
    }
    | {f"annotated-{resource}": f"capacity-agent/sidecar-{resource}" for resource in RESOURCES},
    "worker/resources/limits": {
        f"{condition}-{resource}": resource for resource in RESOURCES for condition in ("worker-limit", "limited")
    },
    "pod/spec/resources/limits": {
        f"{condition}-{resource}": resource for resource in RESOURCES for condition in ("limited", "pod", "pod-limit")
    },
    "pod/spec/resources/requests": {f"pod-{resource}": resource for resource in RESOURCES},
}


class ConditionalPatch(NamedTuple):
    """A patch for the workloads whose labels match the selector. With no selector it is for all."""

    selector: str
    patch: list | dict


def build_add_operation(path, value):
    """Return the JSON patch operation that sets `path` to `value`."""
    return {"op": "add", "path": path, "value": value}


def build_copy_operation(source, path):
    """Return the JSON patch operation that copies `source` to `path`."""
    return {"op": "copy", "from": source, "path": path}


def build_remove_operation(path):
    """Return the JSON patch operation that removes `path`."""
    return {"op": "remove", "path": path}


def nest_value(path, value):
    """Return nested maps that have `value` at the JSON pointer `path`."""
    for key in reversed(path.strip("/").split("/")):
        value = {key: value}
    return value


def find_pointers(value, expected, path):
    """Yield the JSON pointer of each occurrence of `expected` in `value`, which is at `path`."""
    if value == expected:
        yield path
    if not isinstance(value, dict | list):
        return
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in entries:
        yield from find_pointers(item, expected, f"{path}/{key}")


def build_conditional_patches(template_pointer, cases):
    """Yield patches that apply each of `cases` whose selector matches the CONDITIONS of the workload's pod template.

    Kustomize has no conditionals, but it selects the targets of a patch by label. So each map to test temporarily
    replaces the workload's labels, then the map of results does, and finally the original labels are restored.
    """
    referenced_conditions = {term.lstrip("!") for case in cases for term in case.selector.split(",")}
    scratch = f"{template_pointer}/scratch"
    yield [
        build_copy_operation(template_pointer, "/pod"),
        build_add_operation(scratch, {"conditions": WORKER_LABEL}),
        {"op": "move", "from": "/pod", "path": f"{scratch}/pod"},
        build_copy_operation(f"{template_pointer}/spec/containers/0", f"{scratch}/worker"),
        build_copy_operation("/metadata/labels", f"{scratch}/labels"),
    ]
    for path, selectors in CONDITIONS.items():
        if referenced_conditions & set(selectors):
            yield nest_value(f"scratch/{path}", WORKER_LABEL)  # This creates the map if it is missing.
            yield [build_copy_operation(f"{scratch}/{path}", "/metadata/labels")]
        for selector in dict.fromkeys(selectors.values()):
            conditions = [
                condition
                for condition in selectors
                if condition in referenced_conditions and selectors[condition] == selector
            ]
            if conditions:
                yield ConditionalPatch(
                    selector,
                    [build_add_operation(f"{scratch}/conditions/{condition}", "true") for condition in conditions],
                )
    yield [build_copy_operation(f"{scratch}/conditions", "/metadata/labels")]
    yield from cases
    yield [build_copy_operation(f"{scratch}/labels", "/metadata/labels"), build_remove_operation(scratch)]


def build_ca_patch(source, *, optional):
    """Return the patch that sets whether the CA's ConfigMap is optional."""
    volumes = substitute_placeholders(source["base"]["volumes"], is_ca_optional=optional)
    return {"spec": {"volumes": [volume for volume in volumes if "projected" in volume]}}


def build_limited_cases(condition):
    """Yield the cases that set CAPACITY_AGENT_LIMITED to the resources for which `condition` is true."""
    for resources in ["cpu"], ["memory"], RESOURCES:
        selector = ",".join(f"{condition}-{resource}" for resource in resources)
        yield ConditionalPatch(selector, build_limited_patch(",".join(resources)))


def build_limited_patch(value):
    """Return the patch that sets CAPACITY_AGENT_LIMITED to `value`."""
    variable = {"name": "CAPACITY_AGENT_LIMITED", "value": value}
    return {"spec": {"initContainers": [{"name": "capacity-agent", "env": [variable]}]}}


def build_size_cases(template_pointer):
    """Yield the cases that size the sidecar. Kustomize cannot compare values, so two limits imply Guaranteed."""
    resources_pointer = f"{template_pointer}/spec/initContainers/0/resources"
    for resource in RESOURCES:
        annotation = f"{template_pointer}/metadata/annotations/capacity-agent~1sidecar-{resource}"
        yield ConditionalPatch(
            f"annotated-{resource}",
            [
                build_copy_operation(annotation, f"{resources_pointer}/{kind}/{resource}")
                for kind in ("requests", "limits")
            ],
        )
    yield ConditionalPatch(
        "limited-cpu,limited-memory",
        [build_copy_operation(f"{resources_pointer}/limits", f"{resources_pointer}/requests")],
    )
    for resource in RESOURCES:
        limit = f"{resources_pointer}/limits/{resource}"
        request = f"{resources_pointer}/requests/{resource}"
        yield ConditionalPatch(f"!worker-limit-{resource},!pod-{resource}", [build_remove_operation(limit)])
        removals = [build_remove_operation(limit), build_remove_operation(request)]
        yield ConditionalPatch(f"pod-limit-{resource}", removals)
        yield ConditionalPatch(f"pod-{resource},!pod-limit-{resource},!worker-limit-{resource}", removals)
        # From Kubernetes 1.37, a pod-level limit is defaulted only if every container has one. 0 adds nothing to it.
        yield ConditionalPatch(
            f"pod-{resource},!pod-limit-{resource},worker-limit-{resource}",
            [build_add_operation(limit, "0"), build_add_operation(request, "0")],
        )


def build_sidecar_patches(source, template_pointer, mode):
    """Yield the patches that add the sidecar for the first container."""
    size = {"requests": source["requests"], "limits": source["limits"]}
    spec = build_pod_spec(source["base"], source[mode])
    spec = substitute_placeholders(
        spec, image="capacity-agent", resources=size, limited_resources="", is_ca_optional=False
    )
    yield {"metadata": {"labels": WORKER_LABEL}, "spec": spec}
    # A merge puts its own items first. The test operations fail the build if kustomize orders them otherwise.
    yield [
        operation
        for path in find_pointers(spec, WORKER_PLACEHOLDER, f"{template_pointer}/spec")
        for operation in (
            {"op": "test", "path": path, "value": WORKER_PLACEHOLDER},
            build_copy_operation(f"{template_pointer}/spec/containers/0/name", path),
        )
    ]
    fail_open_selectors = ["limited-cpu,limited-memory", "observe"]
    if mode == "once":
        fail_open_selectors += ["!set-limits,!custom-policy", "sets-none,!custom-policy"]
    ca_cases = [ConditionalPatch(selector, build_ca_patch(source, optional=True)) for selector in fail_open_selectors]
    cases = [*build_size_cases(template_pointer), *build_limited_cases("limited"), *ca_cases]
    yield from build_conditional_patches(template_pointer, cases)


def build_required_ca_cases(source, condition, *, selector="!observe"):
    """Return the cases that require the CA, unless `condition` is true for both resources."""
    return [
        ConditionalPatch(f"{selector},!{condition}-{resource}", build_ca_patch(source, optional=False))
        for resource in RESOURCES
    ]


def build_worker_merge_patches(template_pointer, fields, **spec):
    """Yield patches that merge `fields` into the first container, which is renamed temporarily to be the merge key."""
    name_pointer = f"{template_pointer}/spec/containers/0/name"
    backup_pointer = f"{template_pointer}/workerName"
    yield [
        {"op": "move", "from": name_pointer, "path": backup_pointer},
        build_add_operation(name_pointer, WORKER_PLACEHOLDER),
    ]
    yield {"spec": spec | {"containers": [{"name": WORKER_PLACEHOLDER, **fields}]}}
    yield [
        {"op": "test", "path": name_pointer, "value": WORKER_PLACEHOLDER},
        {"op": "move", "from": backup_pointer, "path": name_pointer},
    ]


def build_export_patches(source, template_pointer, mode):
    """Yield the patches that add the export volume. Downward API files do not show a pod-level limit."""
    yield build_limited_patch("")
    yield from build_conditional_patches(
        template_pointer, [*build_limited_cases("worker-limit"), *build_required_ca_cases(source, "worker-limit")]
    )
    export = source["export"]
    yield from build_worker_merge_patches(
        template_pointer, {"volumeMounts": [export["workerMount"]]}, **build_pod_spec(export)
    )


def build_set_limits_patches(source, template_pointer, mode):
    """Yield the patches that annotate the pod with set-limits, and allow the resize."""
    annotation_case = ConditionalPatch(
        "!set-limits", {"metadata": {"annotations": {"capacity-agent/set-limits": "cpu,memory"}}}
    )
    yield from build_conditional_patches(
        template_pointer, [annotation_case, *build_required_ca_cases(source, "limited", selector="!observe,!sets-none")]
    )
    # Kubernetes 1.33 adds a memory limit only under this policy, which a pod that never restarts may not have.
    if mode == "continuous":
        policy = {"resourceName": "memory", "restartPolicy": "RestartContainer"}
        yield from build_worker_merge_patches(template_pointer, {"resizePolicy": [policy]})


def build_spread_patches(source, template_pointer, mode):
    """Yield the patch that adds a soft hostname spread. Kustomize cannot read the slot count, so it uses a bound."""
    if mode == "continuous":
        constraint = substitute_placeholders(source["constraints"]["soft"], slot_count=DEFAULT_MAX_PODS_PER_NODE)
        yield {"spec": {"topologySpreadConstraints": [constraint]}}


def build_security_removal_patch(*fields):
    """Return the pod spec patch that removes `fields` from the sidecar's securityContext."""
    return {"initContainers": [{"name": "capacity-agent", "securityContext": dict.fromkeys(fields)}]}


def build_cgroup_patches(source, template_pointer, mode):
    """Yield the patch that shares the process namespace and the pod's user with the sidecar."""
    if mode == "continuous":  # With --once the sidecar exits before the worker has a cgroup.
        yield {"spec": {"shareProcessNamespace": True, **build_security_removal_patch("runAsUser", "runAsGroup")}}


def build_host_cgroup_patches(source, template_pointer, mode):
    """Yield the patch that mounts the host's cgroup filesystem in the sidecar."""
    if mode == "continuous":
        yield {"spec": build_pod_spec(source["host-cgroup"])}


def build_openshift_patches(source, template_pointer, mode):
    """Yield the patch that leaves the sidecar's user, group and seccomp profile to OpenShift."""
    yield {"spec": build_security_removal_patch("runAsUser", "runAsGroup", "seccompProfile")}


COMPONENTS = {
    "sidecar": (build_sidecar_patches, "Adds the sidecar to each workload labelled capacity-agent/worker=true."),
    "set-limits": (build_set_limits_patches, "After ../sidecar: has the worker's share written into its limits."),
    "export": (build_export_patches, "After ../sidecar: exports the worker's capacity as files."),
    "spread": (build_spread_patches, "Prefers the nodes that have the fewest workers of the namespace."),
    "cgroup": (build_cgroup_patches, "After ../sidecar: reads the worker's cgroup through a shared process namespace."),
    "host-cgroup": (build_host_cgroup_patches, "After ../sidecar: reads the worker's cgroup through a host mount."),
    "openshift": (
        build_openshift_patches,
        "After ../sidecar: leaves the sidecar's user and seccomp profile to OpenShift.",
    ),
}


def render_workload_component(source, build_patches):
    """Return the component that applies the patches from `build_patches` to each kind of workload."""
    patches = []
    for kinds, template_pointer, mode in WORKLOADS:
        for item in build_patches(source, template_pointer, mode):
            selector, patch = item if isinstance(item, ConditionalPatch) else ("", item)
            if isinstance(patch, dict):
                patch = {
                    "kind": kinds.split("|")[0],
                    "metadata": {"name": "any"},
                    **nest_value(template_pointer, patch),
                }
            target = {"kind": kinds, "labelSelector": f"capacity-agent/worker=true,{selector}".rstrip(",")}
            patches.append({"target": target, "patch": dump_yaml(patch)})
    return render_component(patches=patches)


def render_components(source):
    """Return the text of each component's kustomization.yaml, by its path in the repository."""
    files = {}
    for name, (build_patches, description) in COMPONENTS.items():
        component = render_workload_component(source, build_patches)
        files[f"deploy/components/{name}/kustomization.yaml"] = f"# {description}\n{component}"
    return files
