"""Injection with service meshes, OpenShift, Windows and `kubectl debug`. Only the API server is real."""

import pytest

from tests.deploy.cluster import find_by_name, get_measured_containers, get_sidecar_container, get_sidecar_environment
from tests.support.builders import INJECT_LABELS, WORKER_LABELS, build_restricted_container, build_restricted_pod

ISTIO_PORTS = "traffic.sidecar.istio.io/excludeOutboundPorts"
LINKERD_PORTS = "config.linkerd.io/skip-outbound-ports"
OPENSHIFT_ANNOTATIONS = {"openshift.io/sa.scc.uid-range": "1000680000/10000"}


def build_node_affinity(key, operator, *values):
    terms = [{"matchExpressions": [{"key": key, "operator": operator, "values": values}]}]
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    }


@pytest.mark.parametrize(
    ("spec", "expects_injection"),
    [
        ({"nodeSelector": {"beta.kubernetes.io/os": "windows"}}, False),
        ({"nodeSelector": {"node.kubernetes.io/windows-build": "10.0.20348"}}, False),
        (build_node_affinity("kubernetes.io/os", "In", "windows"), False),
        (build_node_affinity("beta.kubernetes.io/os", "In", "linux", "windows"), False),
        (build_node_affinity("kubernetes.io/os", "NotIn", "linux"), False),
        (build_node_affinity("node.kubernetes.io/windows-build", "Exists"), False),
        (build_node_affinity("kubernetes.io/os", "In", "linux"), True),
        (build_node_affinity("kubernetes.io/os", "NotIn", "windows"), True),
        (build_node_affinity("zone", "In", "windows"), True),
    ],
)
def test_possible_windows_pod_is_skipped(cluster, spec, expects_injection):
    assert (
        "initContainers"
        in cluster.create_dry_run("default", build_restricted_pod(INJECT_LABELS, **spec)).json()["spec"]
    ) is expects_injection


@pytest.mark.parametrize(
    ("namespace_metadata", "pod_metadata", "group"),
    [
        ({"istio-injection": "enabled"}, {}, 1337),
        ({"istio.io/rev": "canary"}, {}, 1337),
        ({}, {"sidecar.istio.io/inject": "true"}, 1337),
        ({"istio-injection": "enabled"}, {"sidecar.istio.io/inject": "false"}, 65532),
    ],
)
def test_istio_sidecar_uses_proxy_bypass_group(cluster, namespace_metadata, pod_metadata, group):
    admitted_pod = cluster.admit(
        cluster.create_unique_namespace(namespace_metadata), build_restricted_pod(INJECT_LABELS | pod_metadata)
    )
    assert get_sidecar_container(admitted_pod)["securityContext"]["runAsGroup"] == group
    assert ISTIO_PORTS not in admitted_pod["metadata"]["annotations"]  # It would replace the mesh's own list.


@pytest.mark.parametrize(
    ("namespace_metadata", "pod_metadata", "key", "ports"),
    [
        (OPENSHIFT_ANNOTATIONS, {"sidecar.istio.io/inject": "true"}, ISTIO_PORTS, "7510"),
        (
            {},
            {"sidecar.istio.io/inject": "true", "capacity-agent/cgroup": "process", ISTIO_PORTS: "25"},
            ISTIO_PORTS,
            "25,7510",
        ),
        ({"linkerd.io/inject": "enabled"}, {}, LINKERD_PORTS, "4567,4568,7510"),
        ({LINKERD_PORTS: "25"}, {"linkerd.io/inject": "ingress"}, LINKERD_PORTS, "25,7510"),
        ({"linkerd.io/inject": "enabled"}, {LINKERD_PORTS: "7510,25"}, LINKERD_PORTS, "7510,25"),
        ({"linkerd.io/inject": "enabled"}, {"linkerd.io/inject": "disabled"}, LINKERD_PORTS, None),
    ],
)
def test_registry_port_is_added_to_mesh_exclusions(cluster, namespace_metadata, pod_metadata, key, ports):
    admitted_pod = cluster.admit(
        cluster.create_unique_namespace({}, namespace_metadata), build_restricted_pod(INJECT_LABELS, pod_metadata)
    )
    assert admitted_pod["metadata"]["annotations"].get(key) == ports


@pytest.mark.parametrize(
    ("security_context", "user"),
    [({"runAsUser": 1000680007}, 1000680007), ({"runAsUser": 0}, 1000680000), ({}, 1000680000)],
)
def test_openshift_user_is_in_namespace_range(cluster, security_context, user):
    admitted_pod = cluster.admit(
        cluster.create_unique_namespace(INJECT_LABELS, OPENSHIFT_ANNOTATIONS),
        build_restricted_pod(securityContext=security_context),
    )
    assert get_sidecar_container(admitted_pod)["securityContext"]["runAsUser"] == user
    assert "seccompProfile" not in get_sidecar_container(admitted_pod)["securityContext"]


@pytest.mark.parametrize(
    ("spec", "expects_observe"),
    [
        ({"hostNetwork": True}, True),
        ({"dnsPolicy": "Default"}, True),
        ({"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}, True),
        ({"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"], "searches": ["cluster.local"]}}, False),
        ({"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}, False),
    ],
)
def test_pod_without_cluster_dns_observes_with_warning(cluster, spec, expects_observe):
    response = cluster.create_dry_run("default", build_restricted_pod(INJECT_LABELS, **spec))
    admitted_pod = response.json()
    assert (get_sidecar_environment(admitted_pod)["CAPACITY_AGENT_OBSERVE"] == "true") is expects_observe
    assert ("ClusterFirstWithHostNet" in response.headers.get("Warning", "")) is expects_observe


@pytest.mark.parametrize(
    ("namespace_metadata", "flags"),
    [(INJECT_LABELS, []), ({}, []), ({}, ["--profile=legacy"]), (INJECT_LABELS, ["--keep-init-containers=false"])],
)
def test_debug_copy_observes_same_worker(cluster, namespace_metadata, flags):
    namespace = cluster.create_unique_namespace(namespace_metadata)
    annotations = {"capacity-agent/container": "b", "capacity-agent/export": "true"}
    pods_path = f"/api/v1/namespaces/{namespace}/pods"
    cluster.create(
        pods_path,
        build_restricted_pod(
            INJECT_LABELS, annotations, containers=[build_restricted_container("a"), build_restricted_container("b")]
        ),
    )
    result = cluster.run_kubectl(
        "-n", namespace, "debug", "test", "--copy-to=copy", "--image=busybox", "--profile=general", *flags
    )
    assert result.returncode == 0, result.stderr
    admitted_pod = cluster.call("GET", f"{pods_path}/copy")
    variables = get_sidecar_environment(admitted_pod)
    assert admitted_pod["metadata"]["labels"] == WORKER_LABELS | {"capacity-agent/slot": "false"}
    assert variables["CAPACITY_AGENT_OBSERVE"] == "true"
    assert variables["CAPACITY_AGENT_CONTAINER"] == "b"
    assert get_measured_containers(admitted_pod) == {"b"}
    (mount,) = find_by_name(admitted_pod["spec"]["containers"], "b")["volumeMounts"]
    assert (
        find_by_name(get_sidecar_container(admitted_pod)["volumeMounts"], mount["name"])["mountPath"]
        == variables["CAPACITY_AGENT_EXPORT"]
    )
