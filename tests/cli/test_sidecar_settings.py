"""The sidecar's flags, the reader of a pod's spec and the manifests agree on each setting."""

import json

import msgspec
import pytest

from capacity_agent.cli.flags.definitions import parse_arguments
from capacity_agent.core.model.sidecar_settings import ANNOTATED_FLAGS
from capacity_agent.core.resources.amounts import NO_RESOURCES
from capacity_agent.kube.objects.schema import Annotations
from capacity_agent.kube.objects.sidecar_config import parse_sidecar_config
from scripts.manifests.source import load_source


@pytest.mark.parametrize(
    ("flags", "annotations"),
    [
        ("", {}),
        ("--once --export /run/capacity --limited=cpu", {}),
        ("--export=/run/capacity", {"worker-rereads": "True", "observe": "yes"}),
        ("--min-cpu 2", {"min-cpu": "1", "min-memory": " 1Gi ", "on-unlimited": "cpu=request,memory=refuse"}),
        ("--on-unlimited=memory=refuse", {"set-limits": "cpu", "workers-per-node": "1000"}),
        ("", {"workers-per-node": "1001", "min-memory": "1GB", "min-cpu": "2", "observe": "true"}),
    ],
)
def test_pod_spec_parser_matches_flag_parser(monkeypatch, flags, annotations):
    arguments = ["run", *flags.split()]
    variables = []
    for name, value in annotations.items():
        variable_name = "CAPACITY_AGENT_" + name.upper().replace("-", "_")
        monkeypatch.setenv(variable_name, value)
        field_ref = {"fieldPath": f"metadata.annotations['capacity-agent/{name}']"}
        variables.append({"name": variable_name, "valueFrom": {"fieldRef": field_ref}})
    pod_annotations = {f"capacity-agent/{name}": value for name, value in annotations.items()}

    options = parse_arguments(arguments, tolerant=True)
    config, limited = parse_sidecar_config(
        json.dumps(arguments).encode(), json.dumps(variables).encode(), msgspec.convert(pod_annotations, Annotations)
    )

    assert config.policy == options.rule.build_policy(in_pod=True)
    assert config.once == options.rule.once
    assert config.observing == options.readings.observe
    assert limited == (options.limited or NO_RESOURCES)


def test_manifests_set_a_variable_for_exactly_the_annotated_flags():
    annotations = load_source()["annotations"]
    names = {name for name, form in annotations.items() if form.get("variable", "").startswith("CAPACITY_AGENT_")}
    assert names == set(ANNOTATED_FLAGS)
