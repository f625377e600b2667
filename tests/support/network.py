"""NetworkPolicies and the pods that they select, as JSON."""

from tests.support.builders import WORKER_LABELS, build_container, build_pod

REGISTRY_LABELS = {"app.kubernetes.io/name": "capacity-agent", "app.kubernetes.io/component": "registry"}
DNS_RULE = {"ports": [{"protocol": "UDP", "port": 53}, {"protocol": "TCP", "port": 53}]}
LIMITS = {"cpu": "1", "memory": "1Gi"}


def build_policy(name="policy", namespace="default", **spec):
    """Return a NetworkPolicy that selects every pod, unless `spec` has a `podSelector`."""
    metadata = {"name": name, "namespace": namespace}
    spec = {"podSelector": {}} | spec
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}


def build_worker(
    name="worker", node="node-a", namespace="default", *, registry="registry.capacity-agent.svc:7510", **spec
):
    """Return a worker that has limits, and a sidecar unless `registry` is None."""
    if registry:
        env = [{"name": "CAPACITY_AGENT_REGISTRY", "value": registry}]
        spec["initContainers"] = [build_container("capacity-agent", args=["run"], env=env, restartPolicy="Always")]
    worker = build_pod(name, node, namespace, limits=LIMITS, **spec)
    worker["metadata"]["labels"] = WORKER_LABELS | {"app": "pool"}
    return worker


def build_server(labels, *, namespace, port, node="node-a", address="10.1.0.9"):
    """Return a pod with `labels` that listens on `port` at `address`."""
    containers = [build_container("server", limits=LIMITS, ports=[port])]
    server = build_pod("server", node, namespace, containers=containers, status={"podIP": address})
    server["metadata"]["labels"] = labels
    return server


def build_registry(namespace="capacity-agent", port=7510, **options):
    """Return a registry pod. `options` are those of `build_server`."""
    return build_server(REGISTRY_LABELS, namespace=namespace, port={"name": "grpc", "containerPort": port}, **options)
