"""The admission policies: deploy/source's templates, with the sidecar's spec written as CEL."""

import json
import re
import string
import textwrap

from capacity_agent.core.model import container_conventions
from capacity_agent.core.model.export_files import ORIGINALS_DIRECTORY
from capacity_agent.core.model.slot_settings import RECORD_PREFIX
from capacity_agent.kube.objects.slot_settings import NODE_GROUP_ALPHABET, NODE_GROUP_TEXT_LENGTH
from scripts.manifests.source import REPO, dump_yaml, render_component

_MAX_LINE_LENGTH = 110
_EXPRESSION_INDENT = " " * 10
_VOLUME_NAME_PATTERN = "capacity-agent-(?!ca$).+"  # capacity-agent-ca is a ConfigMap.
_COUNT_PATTERN = "'^([1-9][0-9]{0,2}|1000)$'"
TEMPLATE_NAMES = ["injection.yaml", "fit.yaml", "copies.yaml", "settings.yaml"]
# The CEL expression for each placeholder like $worker in sidecar.yaml.
PLACEHOLDER_EXPRESSIONS = {
    "$image": "variables.image",
    "$worker": "string(variables.worker.name)",
    "$limited_resources": "variables.limitedResources.join(',')",
    "$resources": "{'requests': variables.sidecarRequests, 'limits': variables.sidecarLimits}",
    "$is_ca_optional": "variables.isCaOptional",
    "$slot_count": "variables.slotCount",
    "$workload_selector": "{'matchLabels': {'capacity-agent/workload': variables.workloadKey}}",
    "capacity-agent-export": "variables.exportVolume",
}
# Fragments that the templates use more than once. The expressions refer to a pod's `spec` or to a `container`.
SHARED_FRAGMENTS = {
    "pod_creation_constraints": """
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, capacity-agent]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}""",
    "boolean_values": "['true', '1', 'yes', 'false', '0', 'no']",
    "true_values": "['true', '1', 'yes']",
    "no_maximum": "1000000000000000",
    "prefix_pattern": "'(?i)^capacity[-_.]?agents?([.][^/]*)?/'",
    "lacks_cluster_dns": """spec.?dnsPolicy.orValue('ClusterFirst') == 'Default'
          || spec.?dnsPolicy.orValue('ClusterFirst') == 'ClusterFirst' && spec.?hostNetwork.orValue(false)
          || spec.?dnsPolicy.orValue('') == 'None'
            && !spec.?dnsConfig.?searches.orValue([]).exists(domain, domain.matches('(^|[.])(svc|cluster)[.]'))""",
    # Appended to a path: normalizes it to /a/b, and escapes the separators of --export-files and the kubelet's $(NAME).
    "encode_path": """.split('/').filter(segment, segment != '' && segment != '.').map(segment, '/' + segment).join('')
              .replace('%', '%25').replace(',', '%2C').replace('=', '%3D').replace('$', '%24')""",
    "originals_directory": f"'{ORIGINALS_DIRECTORY}'",
    "record_prefix": f"'{RECORD_PREFIX}'",
    "count_pattern": _COUNT_PATTERN,
    # Appended to a list of record keys: returns the counts of those that have a valid record.
    "lookup_counts": f""".map(key, string(variables.namespaceAnnotations[?('{RECORD_PREFIX}' + key)].orValue('')))
          .filter(text, text.matches({_COUNT_PATTERN})).map(text, int(text))""",
    "node_group_alphabet": f"'{NODE_GROUP_ALPHABET}'",
    "node_group_text_length": str(NODE_GROUP_TEXT_LENGTH),
    # Appended to a list of quantities: returns them as integers, capped so that a multiple fits in 64 bits.
    "to_milli_units": """
          .map(text, int([1e17, quantity(string(text)).asApproximateFloat() * 1e3].min() + 0.5))""",
    "has_conflicting_mount": """container.?volumeMounts.orValue([]).exists(mount,
            mount.mountPath.matches('^(/var)?/run/capacity(/|$)')
            || mount.mountPath.matches('^(/var)?/run/?$') && mount.?readOnly.orValue(false))
          || container.?volumeDevices.orValue([]).exists(device, device.devicePath.matches('^/run/capacity(/|$)'))""",
}


def format_cel(value):
    """Return `value` as a CEL literal. The API server requires one type in each map or list, hence dyn()."""
    if isinstance(value, str) and value in PLACEHOLDER_EXPRESSIONS:
        return PLACEHOLDER_EXPRESSIONS[value]
    if isinstance(value, str) and re.fullmatch(_VOLUME_NAME_PATTERN, value):
        return f"{json.dumps(value)} + variables.volumeSuffix"
    if not isinstance(value, dict | list):
        return json.dumps(value)
    items = list(value.values()) if isinstance(value, dict) else value
    is_homogeneous = len(items) == 1 or all(isinstance(item, str) and not item.startswith("$") for item in items)
    literals = [format_cel(item) if is_homogeneous else f"dyn({format_cel(item)})" for item in items]
    if isinstance(value, list):
        return _format_collection(literals, brackets="[]")
    entries = [f'"{key}": {literal}' for key, literal in zip(value, literals, strict=True)]
    return _format_collection(entries, brackets="{}")


def _format_collection(items, *, brackets):
    opening, closing = brackets
    line = ", ".join(items)
    if len(line) <= _MAX_LINE_LENGTH and "\n" not in line:
        return opening + line + closing
    body = textwrap.indent(",\n".join(items), "  ")
    return f"{opening}\n{body}\n{closing}"


def _format_add_patches(additions):
    """Return a CEL list with a JSON patch for each pair of pointer and value in `additions`."""
    patches = [f'JSONPatch{{op: "add", path: "{path}", value: {format_cel(value)}}}' for path, value in additions]
    return _format_collection(patches, brackets="[]")


def _iterate_container_additions(container):
    """Yield the pointers and values that insert `container` if it has a name, or else extend the inserted sidecar."""
    sidecar_pointer = "/spec/initContainers/0"
    if "name" in container:
        yield sidecar_pointer, container
        return
    for key, value in container.items():
        if key in ("env", "volumeMounts"):
            yield from ((f"{sidecar_pointer}/{key}/-", item) for item in value)
        else:
            yield f"{sidecar_pointer}/{key}", value


def _build_annotation_fragments(annotations):
    formats = {}
    for name, annotation in annotations.items():
        formats[f"capacity-agent/{name}"] = [f"^{annotation['pattern']}$", annotation["hint"]]
    for name in ("container-reason", "fitted", "node-group"):  # The policies write these, so any value is valid.
        formats[f"capacity-agent/{name}"] = ["", ""]
    size_patterns = {resource: formats[f"capacity-agent/sidecar-{resource}"][0] for resource in ("cpu", "memory")}
    format_entries = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in formats.items()]
    return {
        "setting_names": format_cel(list(annotations)),
        "size_patterns": format_cel(size_patterns),
        "annotation_formats": _format_collection(format_entries, brackets="{}"),
        "known_annotations": format_cel(f"After capacity-agent/ comes one of: {', '.join(annotations)}."),
    }


def _build_sidecar_fragments(source):
    fragments = {name: format_cel(source[name]) for name in ("requests", "limits")}
    fragments |= {f"{name}_constraint": format_cel(value) for name, value in source["constraints"].items()}
    fragments["worker_mount"] = format_cel(source["export"]["workerMount"])
    for name in ("base", "continuous", "once", "export", "host-cgroup"):
        key = name.replace("-", "_")
        volumes = source[name].get("volumes", [])
        fragments[key] = _format_add_patches(_iterate_container_additions(source[name]["container"]))
        fragments[f"{key}_volumes"] = _format_add_patches(("/spec/volumes/-", volume) for volume in volumes)
    return fragments


def _build_convention_fragments():
    frameworks = [
        format_cel([name, framework.label, *framework.container_names])
        for name, framework in container_conventions.FRAMEWORKS.items()
    ]
    return {
        "frameworks": _format_collection(frameworks, brackets="[]"),
        "helper_names": format_cel(list(container_conventions.HELPER_NAMES)),
        "helper_size_ratio": format_cel(container_conventions.HELPER_SIZE_RATIO),
        "istio_proxy_name": format_cel(container_conventions.ISTIO_PROXY_NAME),
    }


def _read_template(name):
    """Return the template without its first line, which is a comment about the template itself."""
    return (REPO / "deploy/source" / name).read_text().partition("\n")[2]


def render_policies(source):
    """Return the YAML of all injection policies and their bindings, in API version v1."""
    fragments = _build_sidecar_fragments(source) | _build_annotation_fragments(source["annotations"])
    fragments |= _build_convention_fragments()
    indented_fragments = {name: text.replace("\n", "\n" + _EXPRESSION_INDENT) for name, text in fragments.items()}
    template = string.Template("---\n".join(map(_read_template, TEMPLATE_NAMES)))
    return template.substitute(indented_fragments | SHARED_FRAGMENTS).replace(" \n", "\n")


def render_v1_component():
    """Return the component that adds the chart's policies, and sets injectionInstalled in the limits policy."""
    operations = [
        {"op": "test", "path": "/spec/variables/0/name", "value": "injectionInstalled"},
        {"op": "replace", "path": "/spec/variables/0/expression", "value": "true"},
    ]
    target = {"kind": "ValidatingAdmissionPolicy", "name": "capacity-agent-limits"}
    patch = {"target": target, "patch": dump_yaml(operations)}
    return render_component(resources=["../../chart/files"], patches=[patch])


def render_v1beta1_component():
    """Return the component that applies the v1 component, and changes its mutating policies to v1beta1."""
    operations = [{"op": "replace", "path": "/apiVersion", "value": "admissionregistration.k8s.io/v1beta1"}]
    target = {"kind": "MutatingAdmissionPolicy(Binding)?", "labelSelector": "app.kubernetes.io/name=capacity-agent"}
    patch = {"target": target, "patch": dump_yaml(operations)}
    return render_component(components=["../v1"], patches=[patch])
