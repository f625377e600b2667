"""The objects that the chart renders, and their equality with the kustomize directories."""

import json
import os
import re

import pytest
import yaml

from scripts import generate_packaging
from tests.deploy.cluster import CHART, IMAGE, find_by_name, run_kustomize
from tests.support.binaries import require_binary
from tests.support.builders import build_pod_from_template
from tests.support.commands import run_command
from tests.support.processes import REPO

ALL_VALUES = {
    "image": IMAGE,
    "sidecar": {"image": "small@sha256:abc", "requests": {"memory": "77Mi"}},
    "injection": {"apiVersion": "v1beta1"},
    "permissions": {"workloads": False, "replace": False, "resize": False, "slotRecords": False},
    "registry": {
        "resources": {"limits": {"memory": "2Gi"}},
        "selectors": ["ray.io/node-type=worker"],
        "env": [{"name": "CAPACITY_AGENT_DEFAULT_CPU", "value": "1"}],
        "priorityClassName": "system-cluster-critical",
        "tolerations": [{"operator": "Exists"}],
    },
    "postgresql": {"secret": "database", "key": "uri"},
    "tls": {"issuerRef": {"kind": "ClusterIssuer", "name": "internal"}},
    "otlp": {"endpoint": "http://collector:4318", "protocol": "http/protobuf", "logs": True},
    "monitoring": {"enabled": True, "labels": {"release": "stack"}, "docsUrl": "https://example.com/docs/"},
}


def run_helm_offline(*args, values, expected_exit_code=0):
    """Run helm on the chart with `values` and no cluster."""
    argv = [require_binary("helm"), *args, CHART, f"--kubeconfig={os.devnull}", "--values=-"]
    return run_command(*argv, input=json.dumps(values), expected_exit_code=expected_exit_code)


def index_by_kind_and_name(items):
    return {(item["kind"], item["metadata"]["name"]): item for item in items}


def render_chart(values, *args):
    """Return the chart's objects for `values`, by kind and name."""
    result = run_helm_offline("template", *args, values={"image": IMAGE} | values)
    assert result.stderr == ""
    return index_by_kind_and_name(yaml.load_all(result.stdout, yaml.CSafeLoader))


def test_generated_files_are_current():
    files = generate_packaging.render_chart_files() | generate_packaging.render_kustomize_files(require_binary("helm"))
    assert {path: (REPO / "deploy" / path).read_text() for path in files} == files, "run `make generate`"


@pytest.mark.parametrize("values", [{"image": IMAGE}, ALL_VALUES], ids=["defaults", "everything"])
def test_chart_passes_lint(values):
    run_helm_offline("lint", "--strict", values=values)


def test_rendering_is_deterministic_and_has_no_secret():
    default_objects = render_chart({})
    assert default_objects == render_chart(
        {}, "--kube-version=1.34.0", "--api-versions=security.openshift.io/v1", "--is-upgrade"
    )
    assert "Secret" not in {kind for kind, _ in default_objects}
    assert {item["metadata"]["labels"]["app.kubernetes.io/name"] for item in default_objects.values()} == {
        "capacity-agent"
    }


@pytest.mark.parametrize(
    ("components", "values"),
    [
        ([], {}),
        (["postgres", "deny"], {"postgresql": {"secret": "registry-database"}, "limitsPolicy": {"action": "deny"}}),
    ],
    ids=["defaults", "components"],
)
def test_kustomize_output_equals_chart(tmp_path, components, values):
    def get_relative_paths(*names):
        return [os.path.relpath(REPO / "deploy" / name, tmp_path.resolve()) for name in names]

    def normalize_objects(items):
        build_pod_from_template(items["Deployment", "registry"])["spec"]["containers"][0]["env"].sort(
            key=lambda variable: variable["name"]
        )
        # Kustomize adds empty lines to folded text.
        return json.loads(re.sub(r"(\\n)+", " ", json.dumps([items[key] for key in sorted(items)])))

    kustomization = {
        "resources": get_relative_paths("registry", "policy"),
        "components": get_relative_paths("injection/v1", *components),
        "transformers": get_relative_paths("image"),
        "images": [{"name": "capacity-agent", "newName": IMAGE}],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(kustomization))
    assert normalize_objects(index_by_kind_and_name(run_kustomize(tmp_path))) == normalize_objects(render_chart(values))


def test_values_configure_registry(cluster):
    items = render_chart(ALL_VALUES)
    spec = cluster.admit("capacity-agent", build_pod_from_template(items["Deployment", "registry"]))["spec"]
    (registry,) = spec["containers"]
    env = {
        variable["name"].removeprefix("CAPACITY_AGENT_"): variable.get("value") or variable["valueFrom"]
        for variable in registry["env"]
    }
    assert env["DATABASE"] == {"secretKeyRef": {"name": "database", "key": "uri"}}
    assert env["SELECTOR"].endswith("worker-pool;ray.io/node-type=worker")
    assert env["NO_REPLACE"] == "true"
    assert env["DEFAULT_CPU"] == "1"
    assert ("TLS_SECRET" in env) is False
    assert env["OTEL_EXPORTER_OTLP_ENDPOINT"] == "http://collector:4318"
    assert env["OTEL_EXPORTER_OTLP_PROTOCOL"] == "http/protobuf"
    assert env["OTEL_LOGS_EXPORTER"] == "otlp"
    assert registry["resources"]["limits"] == {"memory": "2Gi"}
    assert spec["priority"] == 2_000_000_000
    secret_name = find_by_name(spec["volumes"], "certificates")["secret"]["secretName"]
    assert secret_name == items["Certificate", "registry"]["spec"]["secretName"]
    roles = {name for kind, name in items if kind.endswith("Role")}
    assert roles == {"capacity-agent-registry", "capacity-agent-viewer", "capacity-agent-scheduler"}


def test_values_configure_monitoring():
    items = render_chart(ALL_VALUES)
    rules = items["PrometheusRule", "capacity-agent"]
    alerts_text = (REPO / "deploy/monitoring/alerts.yaml").read_text()
    assert rules["spec"] == yaml.safe_load(
        alerts_text.replace("runbook_url: docs", "runbook_url: https://example.com/docs")
    )
    assert rules["metadata"]["labels"]["release"] == items["PodMonitor", "registry"]["metadata"]["labels"]["release"]
    dashboard = items["ConfigMap", "capacity-agent-dashboard"]
    assert list(dashboard["data"].values()) == [(REPO / "deploy/monitoring/dashboard.json").read_text()]
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"


@pytest.mark.parametrize("values", [{"storage": {"fsGroup": None}}, {"postgresql": {"secret": "database"}}], ids=str)
def test_registry_security_context_can_defer_to_openshift(values):
    items = render_chart(values)
    spec = build_pod_from_template(items["Deployment", "registry"])["spec"]
    assert not {"runAsUser", "runAsGroup", "fsGroup"} & {
        *spec["securityContext"],
        *spec["containers"][0]["securityContext"],
    }
    assert ("Role", "registry-openshift") not in items


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "name the image"),
        ({"sidecar": {"image": "it's"}}, "/sidecar/image"),
        ({"otlp": {"endpoint": "it's"}}, "/otlp/endpoint"),
        ({"otlp": {"protocol": "http"}}, "/otlp/protocol"),
        ({"otlp": {"logs": True}}, "otlp.logs needs otlp.endpoint"),
        ({"injection": {"apiVersion": "v1alpha1"}}, "/injection/apiVersion"),
        ({"permission": {"replace": False}}, "'permission' not allowed"),
    ],
    ids=str,
)
def test_invalid_value_is_reported(values, message):
    assert message in run_helm_offline("template", values={"image": IMAGE} | values, expected_exit_code=1).stderr
