"""A real registry with the shipped service account and a self-managed certificate, like the Deployment's."""

import tempfile
from pathlib import Path
from types import SimpleNamespace


def start_registry(environment, *flags, env=None):
    """Start the registry in `environment` without waiting for it, and return its process."""
    cluster = environment.api
    directory = Path(tempfile.mkdtemp(dir=environment.directory))
    config = cluster.write_kubeconfig(
        directory / "config", token=cluster.create_token("capacity-agent", "registry", audience=None)
    )
    files = (
        "--tls-cert",
        directory / "tls.crt",
        "--tls-key",
        directory / "tls.key",
        "--publish-ca",
        directory / "ca.crt",
    )
    registry = environment.start_registry(
        "--kubeconfig", config, "--tls-secret", "capacity-agent/registry-tls", *files, *flags, env=env, wait=False
    )
    registry.authority = SimpleNamespace(cert=directory / "ca.crt")
    registry.client_flags += ["--tls-ca", directory / "ca.crt"]
    return registry
