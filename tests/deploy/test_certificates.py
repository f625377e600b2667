"""Real registries with the shipped permissions manage their certificate in the Secret."""

import base64
from datetime import UTC, datetime, timedelta

import pytest

from capacity_agent.registry.auth.certificate_authority import renew_certificates
from tests.deploy.cluster import TLS_SECRET_PATH
from tests.deploy.registry_process import start_registry
from tests.support.builders import WORKER_LABELS, build_restricted_pod
from tests.support.certificates import CertificateAuthority
from tests.support.environment import ProcessEnvironment
from tests.support.processes import wait_until


@pytest.fixture
def environment(cluster, tmp_path):
    """A ProcessEnvironment with one node, and no TLS Secret before or after the test."""
    cluster.request("DELETE", TLS_SECRET_PATH)
    environment = ProcessEnvironment(tmp_path, cluster)
    environment.add_node()
    with environment.exit_stack:
        yield environment
    cluster.request("DELETE", TLS_SECRET_PATH)


def create_tls_secret(cluster, files):
    """Create the registry's TLS Secret with `files`."""
    data = {name: base64.b64encode(text).decode() for name, text in files.items()}
    cluster.create(TLS_SECRET_PATH.rpartition("/")[0], {"metadata": {"name": "registry-tls"}, "data": data})


def get_published_ca(cluster, namespace):
    """Return the CA bundle that is published in `namespace`, or empty bytes."""
    config_map = cluster.request("GET", f"/api/v1/namespaces/{namespace}/configmaps/capacity-agent-ca").json()
    return config_map.get("data", {}).get("ca.crt", "").encode()


def test_concurrent_replicas_create_one_ca_and_publish_before_scheduling(cluster, environment, postgres):
    database = postgres.create_database()
    registries = [start_registry(environment, "--database", database) for _ in range(2)]
    wait_until(
        lambda: all(registry.check_health("readiness") == "SERVING" for registry in registries),
        "a registry and its standby",
    )
    files = cluster.read_certificates()
    assert [registry.authority.cert.read_bytes() for registry in registries] == [files["ca.crt"]] * 2
    written_files = [path for registry in registries for path in registry.authority.cert.parent.iterdir()]
    assert [path for path in written_files if b"PRIVATE KEY" in path.read_bytes()] == []
    record_count = wait_until(
        lambda: sum(len(registry.get_records("registry.certificate")) for registry in registries), "the record"
    )
    assert record_count == 1

    unscheduled_pod = build_restricted_pod(WORKER_LABELS)
    unscheduled_pod["metadata"]["namespace"] = environment.namespace
    cluster.add_object(unscheduled_pod)
    wait_until(
        lambda: get_published_ca(cluster, environment.namespace) == files["ca.crt"], "the CA in the pod's namespace"
    )


def test_sidecar_with_old_ca_survives_renewals_and_failover(cluster, environment, postgres):
    # This CA has an hour left. With the default lifetime, its renewal is due and the overlap outlasts the test.
    initial_files = renew_certificates(
        files={}, namespace="capacity-agent", now=datetime.now(UTC), lifetime=timedelta(minutes=6)
    )
    create_tls_secret(cluster, initial_files)
    start_registry(environment).wait_until_ready().kill()
    rotated_files = cluster.read_certificates()
    assert rotated_files["ca.key"] != initial_files["ca.key"]
    cluster.call("PATCH", TLS_SECRET_PATH, {"data": {"tls.crt": base64.b64encode(b"due").decode()}})

    flags = "--database", postgres.create_database(), "--tls-lifetime", "6s"
    active = start_registry(environment, *flags).wait_until_ready()
    standby = start_registry(environment, *flags)
    (environment.directory / "old.crt").write_bytes(initial_files["ca.crt"])
    old_ca_flags = "--tls-ca", environment.directory / "old.crt", "--registry", f"{active.address},{standby.address}"
    running_sidecar = environment.start_sidecar(active, *old_ca_flags, pod=environment.add_pod())
    running_sidecar.wait_for_capacity(7510)
    wait_until(
        lambda: get_published_ca(cluster, environment.namespace) == rotated_files["ca.crt"],
        "both CAs in the worker's namespace",
    )

    certificates = set()

    def has_renewed_twice():
        certificates.add(cluster.read_certificates()["tls.crt"])
        return len(certificates) > 2

    wait_until(has_renewed_twice, "two renewals")
    active.kill()
    environment.start_sidecar(active, *old_ca_flags, pod=environment.add_pod()).wait_for_capacity(3755)
    running_sidecar.wait_for_capacity(3755)
    assert cluster.read_certificates()["ca.key"] == rotated_files["ca.key"]


def test_deleting_secret_replaces_ca(cluster, environment):
    registry = start_registry(environment, "--tls-lifetime", "6s").wait_until_ready()
    leaked_ca = cluster.read_certificates()["ca.crt"]
    environment.add_pod()
    cluster.call("DELETE", TLS_SECRET_PATH)
    wait_until(
        lambda: get_published_ca(cluster, environment.namespace) == cluster.read_certificates().get("ca.crt"),
        "a new CA",
    )
    assert leaked_ca not in get_published_ca(cluster, environment.namespace)
    environment.start_sidecar(registry, pod=environment.add_pod()).wait_for_capacity(3755)


def test_external_secret_is_served_unchanged(cluster, environment):
    issuer = CertificateAuthority(environment.directory)
    cert, key = issuer.issue_certificate("server", days=1)
    files = {"tls.crt": cert.read_bytes(), "tls.key": key.read_bytes(), "ca.crt": issuer.cert.read_bytes()}
    create_tls_secret(cluster, files)
    environment.start_sidecar(
        start_registry(environment).wait_until_ready(), "--tls-ca", issuer.cert, pod=environment.add_pod()
    ).wait_for_capacity(7510)
    assert cluster.read_certificates() == files


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "it has no ca.crt"), (["--tls-secret", "capacity-agent/other"], 'secrets "other" is forbidden')],
)
def test_unusable_secret_is_reported(cluster, environment, flags, message):
    create_tls_secret(cluster, {"tls.crt": b"text", "tls.key": b"text"})
    registry = start_registry(environment, *flags)
    assert registry.wait() == 65
    assert message in registry.stderr_path.read_text()
