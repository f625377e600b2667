"""The resources of the injected sidecar, and whether its CA volume is optional."""

import pytest

from tests.deploy.cluster import LIMITS, find_by_name, get_sidecar_container, get_sidecar_environment
from tests.support.builders import INJECT_LABELS, build_restricted_container, build_restricted_pod

DEFAULT_REQUESTS = {"cpu": "5m", "memory": "64Mi"}
DEFAULT_LIMITS = {"cpu": "100m", "memory": "96Mi"}
CUSTOM_SIZE = {"cpu": "20m", "memory": "128Mi"}
CUSTOM_SIZE_ANNOTATIONS = {f"capacity-agent/sidecar-{resource}": amount for resource, amount in CUSTOM_SIZE.items()}


@pytest.mark.parametrize(
    ("worker_resources", "annotations", "expected", "limited_resources", "qos"),
    [
        ({}, {}, {"requests": DEFAULT_REQUESTS}, "", "Burstable"),
        (
            {"limits": {"memory": "1Gi"}},
            {},
            {"requests": DEFAULT_REQUESTS, "limits": {"memory": "96Mi"}},
            "memory",
            "Burstable",
        ),
        (
            LIMITS | {"requests": {"cpu": "10m"}},
            {},
            {"requests": DEFAULT_REQUESTS, "limits": DEFAULT_LIMITS},
            "cpu,memory",
            "Burstable",
        ),
        (LIMITS, {}, {"requests": DEFAULT_LIMITS, "limits": DEFAULT_LIMITS}, "cpu,memory", "Guaranteed"),
        ({}, CUSTOM_SIZE_ANNOTATIONS, {"requests": CUSTOM_SIZE}, "", "Burstable"),
        (
            LIMITS,
            CUSTOM_SIZE_ANNOTATIONS,
            {"requests": CUSTOM_SIZE, "limits": CUSTOM_SIZE},
            "cpu,memory",
            "Guaranteed",
        ),
        (
            {},
            {"capacity-agent/sidecar-cpu": "0", "capacity-agent/sidecar-memory": "1GB"},
            {"requests": DEFAULT_REQUESTS},
            "",
            "Burstable",
        ),
    ],
)
def test_sidecar_limits_follow_worker_limits(
    cluster, namespace, worker_resources, annotations, expected, limited_resources, qos
):
    admitted_pod = cluster.create_dry_run(
        namespace,
        build_restricted_pod(
            INJECT_LABELS, annotations, containers=[build_restricted_container(resources=worker_resources)]
        ),
    ).json()
    assert get_sidecar_container(admitted_pod)["resources"] == expected
    assert admitted_pod["status"]["qosClass"] == qos
    assert get_sidecar_environment(admitted_pod)["CAPACITY_AGENT_LIMITED"] == limited_resources


@pytest.mark.parametrize(
    ("limits", "expected_resources"), [(LIMITS["limits"], {}), ({"memory": "1Gi"}, {"requests": {"cpu": "5m"}})]
)
def test_pod_level_resources_cover_sidecar(cluster, namespace, limits, expected_resources):
    request = build_restricted_pod(
        INJECT_LABELS,
        resources={"limits": limits},
        containers=[build_restricted_container(resources={"limits": limits})],
    )
    admitted_pod = cluster.admit(namespace, request)
    assert get_sidecar_container(admitted_pod)["resources"] == expected_resources
    assert get_sidecar_environment(admitted_pod)["CAPACITY_AGENT_LIMITED"] == ",".join(limits)


@pytest.mark.parametrize(
    ("settings", "spec", "optional"),
    [
        ({}, {}, False),
        ({"observe": "true"}, {}, True),
        ({"export": "true"}, {"containers": [build_restricted_container(resources=LIMITS)]}, True),
        ({}, {"restartPolicy": "Never"}, True),
        ({"export": "true"}, {"restartPolicy": "Never"}, False),
        ({"set-limits": "cpu"}, {"restartPolicy": "Never"}, False),
        ({"set-limits": "none"}, {"restartPolicy": "Never"}, True),
        ({"on-unlimited": "cpu=divide,memory=refuse"}, {"restartPolicy": "Never"}, False),
    ],
)
def test_ca_is_optional_only_for_fail_open_worker(cluster, namespace, settings, spec, optional):
    admitted_pod = cluster.admit(
        namespace,
        build_restricted_pod(
            INJECT_LABELS, {f"capacity-agent/{key}": value for key, value in settings.items()}, **spec
        ),
    )
    _, ca = find_by_name(admitted_pod["spec"]["volumes"], "capacity-agent-identity")["projected"]["sources"]
    assert ca["configMap"]["optional"] is optional
