"""Every call and event does a bounded amount of work before yielding to the event loop."""

import asyncio
import sys
from itertools import count

import pytest

from capacity_agent.bookings.intervals import work_budget
from capacity_agent.bookings.model import BookingRefusalReason
from capacity_agent.registry.rpc import worker_list
from tests.bookings import worst_case_scenarios
from tests.bookings.ledger_fixture import LedgerFixture

# A function call takes about 0.2 microseconds, so this count corresponds to less than 50 ms.
MAX_CALLS_PER_ITERATION = 200_000


@pytest.mark.parametrize("build_scenario", worst_case_scenarios.SCENARIOS)
def test_calls_per_loop_iteration_are_bounded(build_scenario, monkeypatch):
    call_count = 0

    def count_call(frame, event, argument):
        nonlocal call_count
        call_count += event in ("call", "c_call")

    fixture, run_workload = build_scenario(
        1000 if build_scenario is worst_case_scenarios.build_mass_expiry_scenario else 600
    )
    monkeypatch.setattr(worker_list, "perf_counter", lambda: 0.05 * call_count / MAX_CALLS_PER_ITERATION)
    sys.setprofile(count_call)
    try:
        max_call_count = worst_case_scenarios.measure_longest_iteration(fixture, run_workload, lambda: call_count)
    finally:
        sys.setprofile(None)
    assert 0 < max_call_count < MAX_CALLS_PER_ITERATION


def test_search_exceeding_time_slices_is_refused(monkeypatch):
    monkeypatch.setattr(work_budget, "MAX_TIME_SLICES", 2)
    assert (
        worst_case_scenarios.build_minutely_and_weekly_scenario(100)[0].get_refusal("job", 4000).reason
        is BookingRefusalReason.TOO_COMPLEX
    )


def test_slow_page_ends_early_and_next_page_resumes(monkeypatch):
    monkeypatch.setattr(worker_list, "perf_counter", count(step=worker_list.MAX_PAGE_SECONDS / 5).__next__)
    fixture = LedgerFixture().add_workers("node", *"abcdefgh")

    async def list_pages():
        return await worst_case_scenarios.RpcHandlers(fixture).list_pages()

    names = [[worker.name for worker in page.workers] for page in asyncio.run(list_pages())]
    assert len(names) > 1
    assert [name for page in names for name in page] == list("abcdefgh")
