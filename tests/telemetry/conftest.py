from contextlib import closing

import pytest

from tests.support.environment import ProcessEnvironment
from tests.telemetry.collector import Collector


@pytest.fixture
def collector():
    """A running OTLP receiver."""
    with closing(Collector()) as receiver:
        yield receiver


@pytest.fixture(scope="module")
def plain_registry(tmp_path_factory):
    """A shared registry outside Kubernetes that exports nothing. Each sidecar must use its own node name."""
    environment = ProcessEnvironment(tmp_path_factory.mktemp("registry"))
    with environment.exit_stack:
        yield environment.start_registry()


@pytest.fixture
def start_sidecar(host, plain_registry):
    """A function that starts a sidecar with the variables `env`, as the only worker of its host."""
    return lambda env, *flags: host.start_sidecar(plain_registry, *flags, env={"NODE_NAME": host.node} | env)
