"""Times rivals against one another on a machine whose speed drifts."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping

_FAR_SLOWER = 8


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
        seconds: How long to go on after the first `min_rounds`, for all of them together.
        min_rounds: The fewest turns that each gets, however long that takes.
        warmup: Untimed calls of each beforehand, for tracing and compiling.
        burst: Calls per turn. The first of several is not timed: it inherits the caches and the
            sleeping threads that the previous rival left.
    """
    for function in rivals.values():
        for _ in range(warmup):
            function()
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    running, deadline = list(rivals), math.inf
    for rounds in itertools.count():
        if rounds == min_rounds:
            deadline = time.perf_counter() + seconds
        if rounds >= min_rounds:
            if time.perf_counter() >= deadline:
                break
            # A far slower rival would use up the time that a close race needs.
            best = min(min(values) for values in samples.values())
            running = [name for name in running if min(samples[name]) < _FAR_SLOWER * best]
        # In a new order each time, so that no rival always follows the same other.
        for name in random.Random(rounds).sample(running, len(running)):
            if burst > 1:
                rivals[name]()
            for _ in range(max(burst - 1, 1)):
                start = time.perf_counter()
                rivals[name]()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in samples.items()}
