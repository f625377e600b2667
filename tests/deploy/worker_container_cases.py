"""Pods with the containers, labels and default resources that frameworks create, and the worker's container in each.

The shapes follow the frameworks' sources. The expected containers are model-labelled.
"""

from typing import NamedTuple

from tests.support.builders import build_container

DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
LARGE = {"cpu": "2", "memory": "4Gi"}
SMALL = {"cpu": "100m", "memory": "128Mi"}
AIRFLOW_LABELS = {"airflow_version": "3.1.0", "kubernetes_pod_operator": "True"}
RAY_LABELS = {"ray.io/node-type": "head", "ray.io/group": "headgroup"}


class Case(NamedTuple):
    """A pod's containers and metadata, with the expected worker container and selection reason."""

    containers: list
    expected_name: str
    expected_reason: str
    labels: dict | None = None
    annotations: dict | None = None


def build_limited(name, limits=LARGE):
    """Return a container whose requests equal `limits`."""
    return build_container(name, limits, limits)


def to_native_sidecar(container):
    """Return `container` as a native sidecar, which a test moves to initContainers."""
    return container | {"restartPolicy": "Always"}


APP = build_container("app")
XCOM = build_container("airflow-xcom-sidecar", {"cpu": "1m", "memory": "10Mi"})
QUEUE_PROXY = build_container("queue-proxy", {"cpu": "25m"})
ISTIO_PROXY = build_container("istio-proxy", SMALL, {"cpu": "2", "memory": "1Gi"})
ENVOY = ISTIO_PROXY | {"name": "envoy"}
LINKERD_PROXY = build_container("linkerd-proxy")
DIND = build_container("dind")
LOG_SHIPPER = build_container("fluentbit")
RAY_AUTOSCALER = build_limited("autoscaler", {"cpu": "500m", "memory": "512Mi"})
# Spark always sets a memory limit, and a CPU limit only on request.
SPARK_EXECUTOR = build_container("spark-kubernetes-executor", LARGE, {"memory": "4Gi"})

CASES = {
    "airflow-limited": Case([build_limited("base"), XCOM], "base", "airflow", AIRFLOW_LABELS),
    "airflow-unlimited": Case([build_container("base"), XCOM], "base", "airflow", AIRFLOW_LABELS),
    "airflow-user-sidecar": Case([build_limited("base"), LOG_SHIPPER], "base", "airflow", AIRFLOW_LABELS),
    "airflow-renamed-base": Case([build_limited("task"), XCOM], "task", "first", AIRFLOW_LABELS),
    "knative": Case(
        [build_limited("user-container"), QUEUE_PROXY],
        "user-container",
        "default",
        annotations={DEFAULT_CONTAINER: "user-container"},
    ),
    "knative-unannotated": Case([build_limited("user-container", SMALL), QUEUE_PROXY], "user-container", "first"),
    "argo": Case(
        [build_container("wait"), build_limited("main")], "main", "default", annotations={DEFAULT_CONTAINER: "main"}
    ),
    "argo-unannotated": Case([build_container("wait"), build_container("main")], "main", "unlimited"),
    "argo-istio": Case(
        [build_container("wait"), build_limited("main"), LOG_SHIPPER, to_native_sidecar(ISTIO_PROXY)],
        "main",
        "default",
        annotations={DEFAULT_CONTAINER: "main"},
    ),
    "tekton-unlimited-step": Case(
        [build_limited("step-clone"), build_container("step-build")], "step-build", "unlimited"
    ),
    "tekton-unlimited-steps": Case(
        [build_container("step-clone"), build_container("step-build")], "step-clone", "first"
    ),
    "tekton-results": Case(
        [build_limited("step-build"), build_container("sidecar-tekton-log-results")], "step-build", "first"
    ),
    "tekton-native-dind": Case(
        [build_limited("step-build"), to_native_sidecar(build_container("sidecar-dind"))], "sidecar-dind", "unlimited"
    ),
    "kuberay-autoscaler": Case([build_container("ray-head"), RAY_AUTOSCALER], "ray-head", "ray", RAY_LABELS),
    "kuberay-user-sidecar": Case([build_limited("llm"), LOG_SHIPPER], "llm", "ray", RAY_LABELS),
    "kuberay-linkerd": Case([LINKERD_PROXY, build_limited("ray-head")], "ray-head", "ray", RAY_LABELS),
    "spark-operator-sidecar": Case(
        [build_limited("spark-kubernetes-driver"), LOG_SHIPPER],
        "spark-kubernetes-driver",
        "spark",
        {"spark-role": "driver"},
    ),
    # Spark appends its container to those of a pod template.
    "spark-pod-template": Case(
        [LOG_SHIPPER, SPARK_EXECUTOR], "spark-kubernetes-executor", "spark", {"spark-role": "executor"}
    ),
    "github-plain-dind": Case([build_limited("runner"), DIND], "dind", "unlimited"),
    "github-native-dind": Case([build_limited("runner"), to_native_sidecar(DIND)], "dind", "unlimited"),
    "github-defaults": Case([build_container("runner"), to_native_sidecar(DIND)], "runner", "unlimited"),
    "github-istio": Case(
        [build_limited("runner"), to_native_sidecar(ISTIO_PROXY), to_native_sidecar(DIND)],
        "dind",
        "unlimited",
        annotations={DEFAULT_CONTAINER: "runner"},
    ),
    "gitlab-defaults": Case([build_container("build"), build_container("helper")], "build", "unlimited"),
    "gitlab-limited": Case([build_limited("build"), build_container("helper")], "build", "first"),
    "gitlab-service": Case(
        [build_limited("build"), build_container("helper"), build_container("svc-0")], "svc-0", "unlimited"
    ),
    "istio-first": Case([ISTIO_PROXY, build_limited("app")], "app", "first", annotations={DEFAULT_CONTAINER: "app"}),
    "istio-native": Case(
        [APP, to_native_sidecar(ISTIO_PROXY)], "app", "unlimited", annotations={DEFAULT_CONTAINER: "app"}
    ),
    "istio-gateway": Case([build_container("istio-proxy")], "istio-proxy", "only"),
    "linkerd-first": Case([LINKERD_PROXY, APP], "app", "unlimited"),
    "linkerd-native": Case([build_limited("app"), to_native_sidecar(LINKERD_PROXY)], "app", "first"),
    "substrate": Case([LOG_SHIPPER, build_limited("ateom")], "ateom", "substrate", {"ate.dev/worker-pool": "a"}),
    # Containers with unknown names.
    "tiny-helper": Case([build_limited("app"), XCOM | {"name": "results"}], "app", "first"),
    "tiny-native-helper": Case([build_limited("app"), to_native_sidecar(XCOM | {"name": "results"})], "app", "first"),
    "tiny-helper-and-dind": Case([build_limited("app"), XCOM | {"name": "results"}, DIND], "dind", "unlimited"),
    "ratio-reached": Case([build_limited("app"), build_container("other", {"cpu": "200m"})], "app", "first"),
    "ratio-not-reached": Case([build_limited("app"), build_container("other", {"cpu": "201m"})], "other", "unlimited"),
    "one-large-request": Case(
        [build_limited("app"), build_container("cache", {"cpu": "1m", "memory": "1Gi"})], "cache", "unlimited"
    ),
    "proxy-first": Case([ENVOY, APP], "app", "unlimited"),
    "proxy-first-equal-request": Case([ENVOY, build_container("app", {"cpu": "100m"})], "app", "unlimited"),
    "app-before-native-sidecar": Case([ENVOY, APP, to_native_sidecar(LOG_SHIPPER)], "app", "unlimited"),
    "native-default-container": Case(
        [APP, to_native_sidecar(DIND)], "dind", "default", annotations={DEFAULT_CONTAINER: "dind"}
    ),
}
