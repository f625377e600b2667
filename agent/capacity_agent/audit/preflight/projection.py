"""Builds the snapshot that a cluster would have once the capacity registry is installed and the workers enforce."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from capacity_agent.core.errors import InputError
from capacity_agent.core.model.nodes import SchedulingConstraints
from capacity_agent.core.model.pod_resources import PodResources
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.policy_overrides import PolicyOverrides
from capacity_agent.core.model.selector import Selector, parse_selector
from capacity_agent.core.model.snapshot import Snapshot
from capacity_agent.core.network.routes import REGISTRY_LABELS, has_labels
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.kube.objects.injection import AdmittedPod

# A test compares these with deploy/registry/deployment.yaml.
REGISTRY_REQUESTS = ResourcePair(500, 1 << 30)
REGISTRY_SELECTORS = "capacity-agent/worker=true;ate.dev/worker-pool"
PodLabels = Mapping[str, Mapping[str, str]]  # by the pod's UID


def is_enforced(pod: Pod) -> bool:
    """Return whether `pod` has started with a sidecar that delivers its share."""
    sidecar = pod.sidecar
    if sidecar is None or sidecar.observing or not pod.started:
        return False
    return sidecar.policy.exports or any(sidecar.policy.set_limits)


def select_sample_pods(pods: Iterable[Pod]) -> dict[str, Pod]:
    """Return for the UID of each of `pods` the first one that has the same template."""
    samples: dict[object, Pod] = {}
    samples_by_uid = {}
    for pod in pods:
        origin = (pod.namespace, pod.workload, pod.pool_name, pod.revision)
        settings = (pod.resources, pod.sidecar, pod.container_hints, pod.slot_settings, pod.scheduling_constraints)
        samples_by_uid[pod.uid] = samples.setdefault((origin, settings), pod)
    return samples_by_uid


def build_enforcing_pod(pod: Pod, admitted: AdmittedPod, overrides: PolicyOverrides) -> Pod:
    """Return `admitted` on the node of `pod`. Its sidecar sets both limits, unless it has another delivery."""
    sidecar = admitted.pod.sidecar
    assert sidecar is not None
    policy = overrides.apply_to(sidecar)
    if not (policy.exports or any(policy.set_limits)):
        policy = replace(policy, set_limits=ResourcePair(True, True))
    return replace(
        admitted.pod,
        uid=pod.uid,
        name=pod.name,
        node=pod.node,
        selected=True,
        sidecar=replace(sidecar, policy=policy, observing=False),
    )


def find_registry_pod(snapshot: Snapshot, labels: PodLabels) -> Pod | None:
    """Return a scheduled pod of the capacity registry, or None."""
    pods = (pod for pod in snapshot.pods.values() if pod.node and not pod.terminating)
    return next((pod for pod in pods if has_labels(labels.get(pod.uid, {}), REGISTRY_LABELS)), None)


def parse_registry_selectors(manifest: bytes | None) -> list[Selector]:
    """Return the selectors in the registry pod's `manifest`, or those of a default installation."""
    containers = msgspec.json.decode(manifest)["spec"]["containers"] if manifest else []
    variables = {entry["name"]: entry.get("value") for container in containers for entry in container.get("env", ())}
    selectors = []
    for text in (variables.get("CAPACITY_AGENT_SELECTOR") or REGISTRY_SELECTORS).split(";"):
        with suppress(InputError):  # The registry reports an invalid selector itself.
            selectors.append(parse_selector(text))
    return selectors


def project_snapshot(
    snapshot: Snapshot, new_pods: Mapping[str, Pod], *, labels: PodLabels, selectors: Sequence[Selector]
) -> Snapshot:
    """Return `snapshot` with `new_pods` in place of the pods of the same UID, and without terminating pods.

    Of the other pods, only those are workers that the registry counts: by their sidecar, or by its `selectors`.
    """

    def project_pod(pod: Pod) -> Pod:
        is_worker = pod.sidecar is not None or any(selector.matches(labels.get(pod.uid, {})) for selector in selectors)
        return pod if pod.selected == is_worker else replace(pod, selected=is_worker)

    return Snapshot(
        nodes=snapshot.nodes,
        pods={uid: new_pods.get(uid) or project_pod(pod) for uid, pod in snapshot.pods.items() if not pod.terminating},
        workload_specs=dict(snapshot.workload_specs),
        slot_records=dict(snapshot.slot_records),
    )


def list_registry_nodes(snapshot: Snapshot) -> list[str]:
    """Return the nodes on which the scheduler may place the registry of a default installation."""
    return [
        name
        for name, node in snapshot.nodes.items()
        if SchedulingConstraints().allows_node(node) and node.labels.get("kubernetes.io/os", "linux") == "linux"
    ]


def add_registry_pods(snapshot: Snapshot, node_names: Iterable[str]) -> Snapshot:
    """Return `snapshot` with a pod of a default registry on each of `node_names`."""
    resources = PodResources(pod_request=REGISTRY_REQUESTS)
    pods = [
        Pod(uid=f"registry/{name}", namespace="capacity-agent", name="registry", node=name, resources=resources)
        for name in node_names
    ]
    return replace(snapshot, pods=snapshot.pods | {pod.uid: pod for pod in pods})
