"""Generates the kustomize components, the injection policies and a SkyPilot task from deploy/source."""

from scripts.manifests.components import render_components
from scripts.manifests.policies import render_policies, render_v1_component, render_v1beta1_component
from scripts.manifests.source import REPO, WORKER_LABEL, build_pod_spec, dump_yaml, load_source, substitute_placeholders

HEADER = "# Generated from deploy/source by `make generate`. Do not edit.\n"


def render_skypilot_task(source):
    """Return a SkyPilot task with the sidecar. A global config would replace the init containers of its controllers."""
    spec = substitute_placeholders(
        build_pod_spec(source["base"], source["once"], source["export"]),
        image="capacity-agent",
        worker="ray-node",
        limited_resources="",
        resources={"requests": source["requests"]},
        is_ca_optional=False,
    )
    spec["containers"] = [{"volumeMounts": [source["export"]["workerMount"]]}]
    annotations = {"capacity-agent/container": "ray-node", "capacity-agent/on-unlimited": "request"}
    pod = {"metadata": {"labels": WORKER_LABEL, "annotations": annotations}, "spec": spec}
    run_script = '. /run/capacity/capacity.env\necho "$CAPACITY_CPUS CPUs"\n'
    return dump_yaml({"run": run_script, "config": {"kubernetes": {"pod_config": pod}}})


def render_manifests():
    """Return the text of every generated file, by its path in the repository."""
    source = load_source()
    files = {
        "examples/skypilot/task.yaml": render_skypilot_task(source),
        # A chart cannot read a file outside its directory, so the only copy of the policies is in the chart.
        "deploy/chart/files/injection.yaml": render_policies(source),
        "deploy/chart/files/kustomization.yaml": dump_yaml({"resources": ["injection.yaml"]}),
        "deploy/injection/v1/kustomization.yaml": render_v1_component(),
        "deploy/injection/v1beta1/kustomization.yaml": render_v1beta1_component(),
        **render_components(source),
    }
    return {path: HEADER + text for path, text in files.items()}


if __name__ == "__main__":
    for path, text in render_manifests().items():
        (REPO / path).parent.mkdir(parents=True, exist_ok=True)
        (REPO / path).write_text(text)
