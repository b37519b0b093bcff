"""How long a file takes on this CPU, beside the same network in float."""

import contextlib
import dataclasses
import math
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import tensorflow as tf

from keras_qdq._export.loops import SpareEnds
from keras_qdq._export.marking import StockProbe
from keras_qdq._export.program import Program
from keras_qdq._export.result import Speed
from keras_qdq._export.streaming.program import StreamingProgram
from keras_qdq.layers._links import Link
from keras_qdq.layers._probe import (
    ActivationQuantizer,
    LinearStep,
    OperationStep,
    Pending,
    WeightQuantizer,
    WeightSlot,
)

_MOST_WEIGHTS_IN_FLOAT = 32_000_000  # A converter keeps many copies of each.
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 50, 0.5


@runtime_checkable
class Timed(Protocol):
    """A backend whose runtime is the device's own, so that its time means something."""

    def write_plain(self, function: Any, program: Program, path: Path) -> None:
        """What the stock converter makes of a traced function."""

    def one_inference(self, path: Path, inputs: list[np.ndarray]) -> Callable[[], object]:
        """Runs these real values on one thread, with nothing around the runtime's own call."""

    def slow_ops(self, path: Path, program: Program, inputs: list[np.ndarray]) -> list[str]:
        """One `"layer: OP"` for each op that misses the runtime's fast kernels."""


class _FloatProbe(StockProbe):
    """Rounds nothing."""

    def run(self, step: LinearStep | OperationStep, args: Any, kwargs: Any, training: bool) -> Any:
        step = dataclasses.replace(step, link=Link(), outputs=[], target=None)
        if isinstance(step, LinearStep):
            step = dataclasses.replace(step, weights=[], dynamic=None)
        return super().run(step, args, kwargs, training)

    def weight(self, quantizer: WeightQuantizer, slot: WeightSlot, training: bool) -> tf.Tensor:
        return slot.value()

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        return self.value(x)


def measure_speed(program: Program, backend: Timed, path: Path, sample: Any) -> Speed | None:
    """On the first entry of `sample`, or on as many as the file takes."""
    if isinstance(program, StreamingProgram):
        specs = program.input_specs
        inputs = [np.zeros([n or 1 for n in s.shape], s.dtype.as_numpy_dtype) for s in specs]
    else:
        inputs, _ = next(program.parts([x[:1] for x in program.as_inputs(sample)]))
    try:
        (run := backend.one_inference(path, inputs))()
    except Exception as error:  # The runtimes' errors have no common class.
        message = f"The file was not timed, since it fails on one sample alone: {error}"
        warnings.warn(f"{message}\nGive it the batch size that `verify` has run.", stacklevel=3)
        return None
    runs = [run]
    if sum(math.prod(w.shape) for w in program.model.weights) <= _MOST_WEIGHTS_IN_FLOAT:
        with contextlib.suppress(Exception):  # Some models convert or run only in our own form.
            plain = path.with_stem("float")
            backend.write_plain(program.trace(_FloatProbe(program), SpareEnds()), program, plain)
            (run := backend.one_inference(plain, inputs))()
            runs.append(run)
    ours, *in_float = _medians(runs)
    return Speed(ours, next(iter(in_float), None), backend.slow_ops(path, program, inputs))


def _medians(runs: list[Callable[[], object]]) -> list[float]:
    """In milliseconds. They take turns, so that a slow spell hits all alike."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < deadline else _FEWEST_ROUNDS):
        rounds.append(list(map(_milliseconds, runs)))
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3
