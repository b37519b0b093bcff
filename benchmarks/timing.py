"""Times rivals against one another on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping


def interleaved_medians(
    rivals: Mapping[str, Callable[[], object]],
    *,
    seconds: float = 1.0,
    min_rounds: int = 5,
    warmup: int = 2,
    burst: int = 1,
) -> dict[str, float]:
    """The median seconds that each function takes. They take turns, so a slow spell hits all alike.

    Args:
        rivals: Functions of no arguments, by name. Each must wait for its work to finish.
        seconds: Roughly how long to measure, for all of them together.
        min_rounds: The fewest turns that each gets, however long that takes.
        warmup: Untimed calls of each beforehand, for tracing and compiling.
        burst: Calls per turn. The first of several is not timed: it inherits the caches and the
            sleeping threads that the previous rival left.
    """
    for function in rivals.values():
        for _ in range(warmup):
            function()
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < min_rounds or time.perf_counter() < deadline:
        for name, function in rivals.items():
            if burst > 1:
                function()
            for _ in range(max(burst - 1, 1)):
                start = time.perf_counter()
                function()
                samples[name].append(time.perf_counter() - start)
        rounds += 1
    return {name: statistics.median(values) for name, values in samples.items()}
