"""Exponential backoff between retries."""

lazy import random  # A successful startup never retries.


def compute_backoff_delay(failure_count: int, initial_delay: float = 0.1, max_delay: float = 10.0) -> float:
    """Return the delay in seconds before the next retry, with jitter so that clients do not retry simultaneously."""
    delay = min(max_delay, initial_delay * 1.6 ** min(failure_count, 20))
    return float(delay * random.uniform(0.5, 1))
