"""Runs seeded simulations."""

from tests.support.unit_tests import reject_unit_test


def run_with_seeds(run_simulation, seeds):
    """Call `run_simulation` with each of `seeds`, and add the seed to any exception."""
    reject_unit_test("a seeded simulation")
    for seed in seeds:
        try:
            run_simulation(seed)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
