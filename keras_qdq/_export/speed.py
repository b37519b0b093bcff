"""Times a file in its runtime, alternating with a float file of the same network."""

import contextlib
import time
import timeit
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_qdq._export.backend import Backend, Contents, Draft, Options
from keras_qdq._export.program import Program
from keras_qdq._export.result import Speed
from keras_qdq._export.streaming.program import StreamingProgram

_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 50, 0.5


def measure_speed(draft: Draft, backend: Backend, sample: Any) -> Speed | None:
    inputs = first_sample(draft.program, sample)
    try:
        (run := backend.one_inference(draft, inputs))()
    except Exception as error:  # The runtimes' errors have no common class.
        message = f"The file was not timed, since it fails on one sample alone: {error}"
        warnings.warn(
            f"{message}\nExport with the `batch_size` of the `verify` data.", stacklevel=3
        )
        return None
    runs = [run]
    with contextlib.suppress(Exception):  # Some models run only in their integer form.
        runs.append(_in_float(draft, backend, inputs))
    ours, *in_float = median_times(runs)
    return Speed(ours, next(iter(in_float), None), backend.slow_ops(draft, inputs))


def first_sample(program: Program, batch: Any) -> list[np.ndarray]:
    """Returns the inputs to time: the batch's first entry, or as many as the file takes."""
    if isinstance(program, StreamingProgram):
        specs = program.input_specs
        return [np.zeros([n or 1 for n in s.shape], s.dtype.as_numpy_dtype) for s in specs]
    return next(program.parts([x[:1] for x in program.as_inputs(batch)]))[0]


def _in_float(draft: Draft, backend: Backend, inputs: list[np.ndarray]) -> Callable[[], object]:
    options = Options(contents=Contents.FLOAT_MODEL)
    plain = backend.write(draft.program, draft.beside("float"), options)
    (run := backend.one_inference(plain, inputs))()
    return run


def median_times(runs: list[Callable[[], object]]) -> list[float]:
    """Returns the median time of each function in `runs`, in milliseconds.

    The functions take turns, so that a temporary slowdown affects all of them equally.
    """
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < deadline else _FEWEST_ROUNDS):
        rounds.append([1e3 * timeit.timeit(run, number=1) for run in runs])
    return np.median(rounds, axis=0).tolist()
