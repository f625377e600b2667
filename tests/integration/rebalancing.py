"""Runs `capacity-agent rebalance` in a scenario, and watches the workers' availability meanwhile."""

import json

from capacity_agent.core.model.rebalance_state import LEASE_ANNOTATION, STATE_ANNOTATION
from capacity_agent.core.model.slot_settings import RECORD_PREFIX
from tests.support.availability import AvailabilityWatch
from tests.support.binaries import require_binary
from tests.support.processes import COMMAND, Process, run_cli


def build_rebalance_arguments(scenario, *flags, kubeconfig=None):
    """Return the arguments for the scenario's namespace, by default with an administrator's kubeconfig."""
    kubeconfig = kubeconfig or scenario.installation.client_kubeconfig
    return ["rebalance", "--kubeconfig", kubeconfig, "--namespace", scenario.namespace, *flags]


def run_rebalance_cli(scenario, *flags, kubeconfig=None):
    """Run the command, and return its CompletedProcess."""
    return run_cli(*build_rebalance_arguments(scenario, *flags, kubeconfig=kubeconfig))


def start_rebalance(scenario, *flags):
    """Start the command with --yes, and return its Process."""
    log = scenario.installation.directory / f"{scenario.namespace}-rebalance"
    return Process([COMMAND, *build_rebalance_arguments(scenario, "--yes", *flags)], log)


def run_rebalance(scenario, *flags, timeout=300):
    """Run the command, check that it succeeds within `timeout` seconds, and return its JSON report."""
    process = start_rebalance(scenario, "--output=json", f"--timeout={timeout}", *flags)
    assert process.wait(timeout + 60) == 0, f"{process.get_output()}\n{scenario.format_state()}"
    return json.loads(process.stdout_path.read_text())


def watch_availability(scenario):
    """Return an AvailabilityWatch of the scenario's namespace."""
    kubectl = [require_binary("kubectl"), "--kubeconfig", scenario.cluster.kubeconfig]
    return AvailabilityWatch(
        kubectl, scenario.namespace, scenario.installation.directory / f"{scenario.namespace}-pods"
    )


def read_slot_annotations(scenario):
    """Return the namespace's records, and the state and lease of a rebalance, by annotation name."""
    annotations = scenario.cluster.call("GET", f"/api/v1/namespaces/{scenario.namespace}")["metadata"].get(
        "annotations"
    )
    prefixes = (RECORD_PREFIX, STATE_ANNOTATION, LEASE_ANNOTATION)
    return {name: value for name, value in (annotations or {}).items() if name.startswith(prefixes)}
