"""The resources in a pod's status, on a node of 8 CPUs and 16Gi."""

import pytest

from capacity_agent.core.messages.log_record import Trigger, find_change_trigger, has_significant_change
from capacity_agent.core.model.node_view import Source
from capacity_agent.core.model.node_view_builder import build_node_view, build_worker, build_worker_pod_info
from capacity_agent.wire.decisions import decode_decision, encode_decision
from capacity_agent.wire.views import decode_view, encode_view
from tests.core.decision_helpers import compute_pod_decision, read_node, read_pod
from tests.support.builders import build_container, build_node, build_pod

MI = 2**20
GI = 2**30
HELPER_LIMITS = {"cpu": "400m", "memory": "320Mi"}


def build_resizing_pod(*, desired, applied, condition=None, pod_level=False, **spec):
    """Return a worker whose memory limit is `desired` in the spec and `applied` in the status."""
    limits = {"cpu": "1", "memory": desired}
    applied_resources = {"limits": {"cpu": "1", "memory": applied}}
    status = {"conditions": [condition] if condition else []}
    if pod_level:
        return build_pod(
            "resizing", resources={"limits": limits}, status=status | {"resources": applied_resources}, **spec
        )
    status["containerStatuses"] = [{"name": "worker", "resources": applied_resources}]
    return build_pod("resizing", limits=limits, status=status, **spec)


@pytest.mark.parametrize(
    "spec",
    [
        {"containers": [build_container(), build_container("proxy", limits=HELPER_LIMITS)]},
        {"initContainers": [build_container("setup", limits=HELPER_LIMITS)]},
        {"initContainers": [build_container("proxy", limits=HELPER_LIMITS, restartPolicy="Always")]},
        {
            "initContainers": [build_container("setup", limits=HELPER_LIMITS)],
            "resources": {"requests": {"cpu": "100m"}},
        },
    ],
)
def test_summed_status_limits_are_not_pod_level_limits(spec):
    worker = build_pod("w", status={"resources": {"limits": HELPER_LIMITS}}, **spec)
    assert compute_pod_decision(worker, build_pod("v")).capacity == (4000, 8 * GI)


def test_pod_level_limit_is_declared_per_resource():
    status = {"resources": {"limits": {"cpu": "400m", "memory": "1Gi"}}}
    resource_decisions = compute_pod_decision(
        build_pod("w", resources={"limits": {"memory": "1Gi"}}, status=status)
    ).resources
    assert resource_decisions.cpu.source is Source.NODE_SHARE
    assert resource_decisions.memory.source is Source.POD_LIMIT


def test_pod_level_limit_in_container_status_is_not_container_limit():
    containers = [
        build_container(limits={"memory": "1Gi"}),
        build_container("proxy", requests={"cpu": "100m"}, limits=HELPER_LIMITS),
    ]
    status = {"containerStatuses": [{"name": "worker", "resources": {"limits": {"cpu": "2", "memory": "1Gi"}}}]}
    cpu_decision = compute_pod_decision(
        build_pod("w", containers=containers, resources={"limits": {"cpu": "2"}}, status=status)
    ).resources.cpu
    assert cpu_decision.value == 1900
    assert cpu_decision.source is Source.POD_LIMIT


@pytest.mark.parametrize(
    ("applied", "overhead"),
    [
        ({"cpu": "420m", "memory": str(10**9 // 4096 * 4096)}, {}),
        ({"cpu": "670m", "memory": "1100M"}, {"cpu": "250m", "memory": "100M"}),
        ({"cpu": "417m", "memory": "1G"}, {"cpu": "250m", "memory": "100M"}),
    ],
)
def test_cgroup_rounding_and_overhead_are_not_a_resize(applied, overhead):
    resources = {"limits": {"cpu": "417m", "memory": "1G"}}
    decision = compute_pod_decision(
        build_pod("w", resources=resources, overhead=overhead, status={"resources": {"limits": applied}})
    )
    assert decision.capacity == (417, 10**9)
    assert not decision.warning


@pytest.mark.parametrize("pod_level", [False, True])
@pytest.mark.parametrize(
    ("desired", "applied", "reason", "expected_capacity", "expected_charge"),
    [
        ("100Mi", "4Gi", None, 100 * MI, 4 * GI),
        ("4Gi", "100Mi", "Deferred", 100 * MI, 4 * GI),
        ("4Gi", "100Mi", "Infeasible", 100 * MI, 100 * MI),
        ("100Mi", "4Gi", "Infeasible", 100 * MI, 4 * GI),
        ("100Mi", "100Mi", None, 100 * MI, 100 * MI),
        ("100Mi", None, "Deferred", 100 * MI, 8 * GI),
        ("100Mi", "64Gi", None, 100 * MI, 8 * GI),
        ("12Gi", None, "Deferred", 12 * GI, 12 * GI),
        ("0", "100Mi", None, 100 * MI, 8 * GI),
    ],
)
def test_node_is_charged_higher_limit(desired, applied, reason, expected_capacity, expected_charge, pod_level):
    condition = {"type": "PodResizePending", "reason": reason} if reason else None
    resizing = build_resizing_pod(desired=desired, applied=applied, condition=condition, pod_level=pod_level)
    assert compute_pod_decision(resizing, build_pod("neighbour")).capacity.memory == expected_capacity
    assert compute_pod_decision(build_pod("neighbour"), resizing).capacity.memory == 16 * GI - expected_charge


@pytest.mark.parametrize(
    ("target", "pod_level", "expected_charge"),
    [('container "worker"', False, 8 * GI), ("pod", True, 8 * GI), ('container "proxy"', False, 100 * MI)],
)
def test_rejected_first_limit_is_not_applied(target, pod_level, expected_charge):
    message = f"attempting to set {target} memory limit ({100 * MI}) below current usage ({GI})"
    condition = {"type": "PodResizeInProgress", "reason": "Error", "message": message}
    resizing = build_resizing_pod(desired="100Mi", applied="100Mi", condition=condition, pod_level=pod_level)
    assert compute_pod_decision(build_pod("neighbour"), resizing).capacity.memory == 16 * GI - expected_charge


@pytest.mark.parametrize(("reason", "is_error"), [("Deferred", False), ("Infeasible", True)])
def test_pending_resize_message(reason, is_error):
    condition = {"type": "PodResizePending", "reason": reason, "message": "insufficient memory"}
    pod = read_pod(build_resizing_pod(desired="4Gi", applied="100Mi", condition=condition))
    pod_info = build_worker_pod_info(pod, "")
    expected = f"the kubelet reports the resize as {reason}: insufficient memory"
    assert pod_info.resizing == expected
    assert pod_info.resize_error == (expected if is_error else "")


def test_record_reports_charged_limit():
    decision = compute_pod_decision(build_resizing_pod(desired="100Mi", applied="4Gi"))
    notes = " ".join(decision.resources.memory.notes)
    assert decision.warning
    assert decision.resources.memory.charged_limit == 4 * GI
    assert "the node is charged a limit of 4Gi" in notes
    assert "not the effective limit" not in notes


def test_completed_resize_is_logged():
    pending = compute_pod_decision(build_resizing_pod(desired="100Mi", applied="4Gi"))
    completed = compute_pod_decision(build_resizing_pod(desired="100Mi", applied="100Mi"))
    assert has_significant_change(pending, completed)
    assert find_change_trigger(pending, completed) is Trigger.RESIZE
    assert not completed.warning


def test_charged_limit_survives_encoding():
    resizing = build_resizing_pod(desired="100Mi", applied=None)
    view = build_node_view(read_node(build_node()), [read_pod(resizing)], lambda parsed: build_worker(parsed, ""))
    decision = compute_pod_decision(resizing)
    assert decode_view(encode_view(view)) == view
    assert decode_decision(encode_decision(decision)) == decision


@pytest.mark.parametrize(
    ("desired", "allocated", "applied", "reason", "expected_charge"),
    [
        ("1", "3", "3", None, 3000),
        ("1", "1", "3", None, 3000),
        ("6", "2", "2", "Deferred", 6000),
        ("64", "2", "2", "Infeasible", 2000),
    ],
)
def test_init_container_resize_is_charged(desired, allocated, applied, reason, expected_charge):
    init_status = {"name": "setup", "resources": {"requests": {"cpu": applied}}}
    init_status["allocatedResources"] = {"cpu": allocated}
    status = {"initContainerStatuses": [init_status]}
    status["conditions"] = [{"type": "PodResizePending", "reason": reason}] if reason else []
    resizing = build_pod(
        "p", requests={"cpu": "500m"}, initContainers=[build_container("setup", {"cpu": desired})], status=status
    )
    assert read_pod(resizing).resources.pod_request.cpu == expected_charge


def test_pod_allocation_covers_container_not_yet_created():
    status = {"allocatedResources": {"cpu": "3250m"}}
    resizing = build_pod(
        "p", initContainers=[build_container("setup", {"cpu": "1"})], overhead={"cpu": "250m"}, status=status
    )
    assert read_pod(resizing).resources.pod_request.cpu == 3250
