import pytest

from tests.deploy.cluster import RESTRICTED_LABELS, Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A dedicated API server with capacity-agent installed, since its policies are cluster-wide."""
    server = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        server.install()
        server.wait_for_policies()
        yield server
    finally:
        server.close()


@pytest.fixture
def namespace(cluster):
    """A new namespace that enforces Pod Security `restricted`."""
    return cluster.create_unique_namespace(RESTRICTED_LABELS)
