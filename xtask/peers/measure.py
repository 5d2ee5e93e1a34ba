"""The method of `tensorverbs bench`, for programs in Python."""

import statistics
from collections.abc import Callable

WARM_UPS = 2


def median_row(name: str, operation: str, size: int, run_once: Callable[[int], float]) -> str:
    """`run_once` gets the run's number, and returns its seconds."""
    runs = 9 if size > 1 << 20 else 201
    seconds = [run_once(run) for run in range(WARM_UPS + runs)]
    return f"{name},{operation},{size},{statistics.median(seconds[WARM_UPS:]) * 1e6:.2f}"
