"""Searches over step functions, compared with a list that has one value per tick."""

from itertools import accumulate
from random import Random

import pytest

from capacity_agent.bookings.intervals import step_function
from capacity_agent.bookings.intervals.step_function import StepFunction, find_max_sum, iterate_increasing_areas
from capacity_agent.bookings.intervals.work_budget import WorkBudget

TICK_COUNT = 120


@pytest.mark.parametrize("block_size", [1, 4, 128])
@pytest.mark.parametrize("seed", range(5))
def test_searches_match_brute_force_under_updates(seed, block_size, monkeypatch):
    monkeypatch.setattr(step_function, "BLOCK_SIZE", block_size)
    random = Random(seed)
    deltas = [0] * (2 * TICK_COUNT)
    active_intervals = []
    functions = [StepFunction({}), StepFunction({})]

    def add_interval(function, interval, amount):
        start, end = interval
        for time, change in ((start, amount), (end, -amount)):
            function.add_delta(time, change)
            deltas[time] += change

    for iteration in range(300):
        if active_intervals and random.random() < (0.2 if iteration < 150 else 0.85):
            function, interval, amount = active_intervals.pop(random.randrange(len(active_intervals)))
            add_interval(function, interval, -amount)
        else:
            active_intervals.append(
                (random.choice(functions), sorted(random.sample(range(TICK_COUNT), 2)), random.randint(1, 9))
            )
            add_interval(*active_intervals[-1])
        values = list(accumulate(deltas))
        window = random.randint(1, 60)
        first_tick, last_tick = sorted(random.choices(range(TICK_COUNT), k=2))
        assert find_max_sum(
            functions, since=first_tick, until=last_tick + 1, lower_bound=0, budget=WorkBudget()
        ) == max(values[first_tick : last_tick + 1])
        max_area = max(sum(values[start : start + window]) for start in range(first_tick, last_tick + 1))
        search_range = {"window": window, "first_start": first_tick, "last_start": last_tick}
        assert max(iterate_increasing_areas(functions, **search_range, threshold=-1, budget=WorkBudget())) == max_area
        assert not list(iterate_increasing_areas(functions, **search_range, threshold=max_area, budget=WorkBudget()))
