"""An API server on which the shipped scripts and chart run, and functions that inspect admitted pods."""

import base64
import os
import secrets
from pathlib import Path

import yaml

from tests.support.apiserver import STRATEGIC_MERGE_PATCH, ApiServer
from tests.support.binaries import require_binary
from tests.support.builders import INJECT_LABELS, WORKER_LABELS, build_restricted_pod, build_workload
from tests.support.commands import run_command
from tests.support.kubelet import resolve_environment
from tests.support.processes import REPO, build_clean_environment, wait_until

IMAGE = "localhost:5000/capacity-agent:test"
CHART = REPO / "deploy/chart"
RELEASE_ARGS = "capacity-agent", "--namespace=capacity-agent"
REGISTRY_DEPLOYMENT_PATH = "/apis/apps/v1/namespaces/capacity-agent/deployments/registry"
REGISTRY_PVC_PATH = "/api/v1/namespaces/capacity-agent/persistentvolumeclaims/registry"
TLS_SECRET_PATH = "/api/v1/namespaces/capacity-agent/secrets/registry-tls"
OPT_OUT_LABELS = {"capacity-agent/inject": "false"}
RESTRICTED_LABELS = {
    "pod-security.kubernetes.io/enforce": "restricted",
    "pod-security.kubernetes.io/warn": "restricted",
}
EXPORT_ANNOTATIONS = {"capacity-agent/export": "true"}
LIMITS = {"limits": {"cpu": "1", "memory": "1Gi"}}
WORKLOAD_KINDS = ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob"]


class Cluster(ApiServer):
    """An ApiServer with methods that install capacity-agent and exercise its admission policies."""

    def build_kubectl_environment(self, binary_directory=None):
        """Return an environment whose kubectl uses this server. `binary_directory` comes first in PATH."""
        directories = [binary_directory, Path(require_binary("kubectl")).parent, os.environ["PATH"]]
        return build_clean_environment(
            KUBECONFIG=self.kubeconfig,
            KUBECACHEDIR=self.directory / "cache",
            PATH=os.pathsep.join(str(directory) for directory in directories if directory),
        )

    def run_script(self, name, *args, expected_exit_code=0, binary_directory=None, repo=REPO):
        """Run the script deploy/`name` of `repo` against this server, and return the completed process."""
        environment = self.build_kubectl_environment(binary_directory)
        script = Path(repo, "deploy", name)
        return run_command(script, *args, env=environment, cwd=self.directory, expected_exit_code=expected_exit_code)

    def install(self, *args, **options):
        """Run install.sh without waiting for the rollout. `options` are those of `run_script`."""
        return self.run_script("install.sh", IMAGE, "--no-wait", *args, **options)

    def run_helm(self, *args, expected_exit_code=0):
        """Run helm against this server, and return the completed process."""
        environment = build_clean_environment(KUBECACHEDIR=self.directory / "cache")
        argv = [require_binary("helm"), "--kubeconfig", self.kubeconfig, *args]
        return run_command(*argv, env=environment, expected_exit_code=expected_exit_code)

    def create_unique_namespace(self, labels=None, annotations=None):
        """Create a namespace with a random name, and return the name once the admission policies can read it."""
        name = f"test-{secrets.token_hex(4)}"
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels, "annotations": annotations}})
        # A policy reads the namespace from a cache, and responds with 404 until the cache has the namespace.
        deployment = build_workload("Deployment", build_restricted_pod(WORKER_LABELS))
        wait_until(lambda: self.create_dry_run(name, deployment).status != 404, "the namespace")
        return self.create_namespace(name)

    def create_dry_run(self, namespace, item):
        """Send `item` through admission and validation without storing it, and return the response."""
        return self.request("POST", f"{get_collection_path(namespace, item)}?dryRun=All&fieldValidation=Strict", item)

    def admit(self, namespace, item):
        """Return `item` as admission mutates it. Fail on a denial or a warning."""
        response = self.create_dry_run(namespace, item)
        assert response.status == 201, response.data.decode()
        assert get_warning(response) == ""
        return response.json()

    def wait_for_policies(self):
        """Wait until each policy is in effect. The API server loads policies once a second, so not all at once."""

        def submit_pod(*args, **spec):
            return self.create_dry_run("default", build_restricted_pod(*args, **spec))

        wait_until(lambda: get_warning(submit_pod(WORKER_LABELS)), "the limits policy")
        wait_until(lambda: get_warning(submit_pod(annotations={"capacity-agent/typo": "true"})), "the settings policy")
        wait_until(lambda: "initContainers" in submit_pod(INJECT_LABELS).json().get("spec", {}), "injection")
        injected_spec = submit_pod(INJECT_LABELS).json()["spec"]
        wait_until(lambda: "labels" in submit_pod(**injected_spec).json()["metadata"], "the policy for copies")

    def wait_for_database_policy(self):
        """Wait until admission denies moving a running registry from SQLite to PostgreSQL."""
        secret = {"secretKeyRef": {"name": "database", "key": "url"}}
        variable = {"name": "CAPACITY_AGENT_DATABASE", "value": None, "valueFrom": secret}
        patch = {"spec": {"template": {"spec": {"containers": [{"name": "registry", "env": [variable]}]}}}}

        def is_denied():
            path = f"{REGISTRY_DEPLOYMENT_PATH}?dryRun=All"
            return self.request("PATCH", path, patch, content_type=STRATEGIC_MERGE_PATCH).status == 403

        wait_until(is_denied, "the database policy")

    def read_certificates(self):
        """Return the files in the registry's TLS Secret, which does not exist until a registry has run."""
        data = self.request("GET", TLS_SECRET_PATH).json().get("data", {})
        return {name: base64.b64decode(value) for name, value in data.items()}


def get_collection_path(namespace, item):
    """Return the API path to which `item` is posted in `namespace`."""
    root = "/api" if item["apiVersion"] == "v1" else "/apis"
    return f"{root}/{item['apiVersion']}/namespaces/{namespace}/{item['kind'].lower()}s"


def get_warning(response):
    """Return the admission warnings of `response`, or an empty string."""
    return response.headers.get("Warning", "")


def run_kustomize(directory):
    """Return the objects that kustomize builds from `directory`. Fail on a warning."""
    result = run_command(require_binary("kubectl"), "kustomize", directory)
    assert result.stderr == ""
    return list(yaml.safe_load_all(result.stdout))


def apply_components(directory, items, *components):
    """Return `items` patched by the named `components` of deploy/components. The overlay is written to `directory`."""
    (directory / "items.yaml").write_text(yaml.safe_dump_all(items))
    paths = [os.path.relpath(REPO / "deploy/components" / name, directory.resolve()) for name in components]
    images = [{"name": "capacity-agent", "newName": IMAGE}]
    kustomization = {"resources": ["items.yaml"], "components": paths, "images": images}
    (directory / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    return run_kustomize(directory)


def find_by_name(items, name):
    """Return the only one of `items` whose `name` field equals `name`."""
    (match,) = (item for item in items if item["name"] == name)
    return match


def get_sidecar_container(pod):
    """Return the capacity-agent init container of `pod`."""
    return find_by_name(pod["spec"]["initContainers"], "capacity-agent")


def get_sidecar_environment(pod):
    """Return the sidecar's environment variables, with downward API references resolved."""
    return resolve_environment(pod, get_sidecar_container(pod))


def get_measured_containers(pod):
    """Return the names of the containers whose resources the sidecar's downward API volume exposes."""
    mounts = get_sidecar_container(pod)["volumeMounts"]
    (volume_name,) = (mount["name"] for mount in mounts if mount["mountPath"] == "/etc/podinfo")
    items = find_by_name(pod["spec"]["volumes"], volume_name)["downwardAPI"]["items"]
    return {item["resourceFieldRef"]["containerName"] for item in items if "resourceFieldRef" in item}
