"""Loads the cluster for the commands: from dumps, or from the API server that kubectl would use."""

import os
import select
import sys
from collections.abc import Callable, Sequence
from io import BufferedReader
from typing import cast

from capacity_agent.cli.exit_codes import print_error
from capacity_agent.cli.flags.options import ClusterSourceOptions, RebalanceOptions
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.selector import Selector
from capacity_agent.core.model.snapshot import Snapshot
lazy from capacity_agent.kube.client.api_client import KubeClient
lazy from capacity_agent.kube.client.snapshot_reader import read_cluster_snapshot
lazy from capacity_agent.kube.dump.loader import read_dumps
lazy from capacity_agent.kube.objects.inventory import Inventory
lazy from capacity_agent.kube.objects.schema import KubeObject

_HOME_KUBECONFIG = os.path.expanduser("~/.kube/config")


def read_dump(options: ClusterSourceOptions, inventory: Inventory | None = None) -> Snapshot | None:
    """Return the snapshot in the --cluster dumps, or None if the flag is unset."""
    if not options.cluster:
        return None
    return read_dumps(options.cluster, options.selector, inventory)


def create_api_client(options: ClusterSourceOptions | RebalanceOptions) -> KubeClient:
    """Return a client for the kubeconfig, or for the pod's service account if there is no kubeconfig."""
    use_service_account = not _has_kubeconfig(options) and "KUBERNETES_SERVICE_HOST" in os.environ
    kubeconfig = options.kubeconfig or os.environ.get("KUBECONFIG") or _HOME_KUBECONFIG
    api = KubeClient(None if use_service_account else kubeconfig, options.context or None)
    api.on_wait = print_error
    return api


def _has_kubeconfig(options: ClusterSourceOptions | RebalanceOptions) -> bool:
    if options.kubeconfig or options.context or os.environ.get("KUBECONFIG"):
        return True
    return os.path.exists(_HOME_KUBECONFIG)


def load_snapshot(options: ClusterSourceOptions, inventory: Inventory) -> tuple[Snapshot, KubeClient | None]:
    """Return the cluster's snapshot, and the API client that read it (None for a dump)."""
    # Standard input may belong to a calling script, so it is read implicitly only if no cluster is configured.
    if not (options.cluster or _has_kubeconfig(options)) and _has_piped_input():
        return read_dumps(["-"], options.selector, inventory), None
    if snapshot := read_dump(options, inventory):
        return snapshot, None
    api = create_api_client(options)
    return read_live_snapshot(api, options.selector, on_pod=inventory.add_pod), api


def read_live_snapshot(
    api: KubeClient, selectors: Sequence[Selector], *, on_pod: Callable[[str, Pod, KubeObject], None]
) -> Snapshot:
    """Call `read_cluster_snapshot`, and show its progress on a terminal."""
    try:
        return read_cluster_snapshot(api, selectors, progress=_show_read_count, on_pod=on_pod)
    finally:
        _print_progress("")


def _has_piped_input() -> bool:
    if not sys.stdin or sys.stdin.isatty() or not select.select([sys.stdin], [], [], 1)[0]:
        return False
    return bool(cast(BufferedReader, sys.stdin.buffer).peek(1))


def _show_read_count(kind: str, count: int) -> None:
    _print_progress(f"read {count:,} {kind}...")


def _print_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
