"""Seeded random namespaces converge after every operation. SLOT_TEST_SEEDS=START:STOP selects other seeds."""

import os
import random
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import batched

import pytest

from tests.integration.random_namespace import RandomNamespace
from tests.integration.scenario_environment import ScenarioEnvironment

pytestmark = pytest.mark.timeout(900)

SEEDS = range(*map(int, os.environ.get("SLOT_TEST_SEEDS", "0:4").split(":")))
# The namespaces of one test share the registry, and so its restarts.
NAMESPACES_PER_TEST = 4
OPERATION_COUNT = 10


@contextmanager
def annotate_failure(namespace):
    """Add the seed and the operations of `namespace` to a failed assertion."""
    try:
        yield
    except AssertionError as error:
        error.add_note("\n".join(namespace.history))
        raise


def wait_until_converged(namespaces):
    for namespace in namespaces:
        with annotate_failure(namespace):
            namespace.wait_until_converged()


@pytest.mark.parametrize("seeds", list(batched(SEEDS, NAMESPACES_PER_TEST, strict=False)), ids=str)
def test_no_pod_waits_beside_free_slot(installation, seeds):
    restart_index, database_loss_index = random.Random(seeds[0]).sample(range(OPERATION_COUNT - 1), 2)
    faults = {
        restart_index: ("restart the registry", installation.restart_registry),
        database_loss_index: ("lose the database", partial(installation.restart_registry, lose_database=True)),
    }
    with ExitStack() as stack:
        scenarios = [stack.enter_context(closing(ScenarioEnvironment(installation))) for _ in seeds]
        namespaces = list(map(RandomNamespace, scenarios, seeds, strict=True))
        wait_until_converged(namespaces)
        for index in range(OPERATION_COUNT):
            for namespace in namespaces:
                namespace.apply_random_operation()
            if index in faults:
                description, inject_fault = faults[index]
                inject_fault()
                for namespace in namespaces:
                    namespace.history.append(description)
            wait_until_converged(namespaces)
        for namespace in namespaces:
            with annotate_failure(namespace):
                namespace.scenario.check_invariants()
