"""Makes inputs that the user has not given: zeros, random values, and data at other sizes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._export.backend import Draft, Runner
from keras_qdq._export.program import Program
from keras_qdq._export.result import ExportError, Port
from keras_qdq._graph.passes.input_ranges import Ids
from keras_qdq._running import QUICK

_USUAL_SIZE = 32
_GOLDEN_SIZES = (32, 16, 8, 64, 256)
"""The sizes that are tried for the free axes of random inputs, in this order."""
_CHANGES_OF_SIZE = (lambda n: n + 1, lambda n: n - 2, lambda n: n // 2, lambda n: 2 * n)
"""How free sizes are varied, to test a file at other input sizes.

Padding and pooling depend on a size's remainder, and some models take only multiples of a stride.
"""
_OTHER_SIZES = 2
_MOST_WEIGHTS = 100_000_000
"""Larger models skip the run on zeros.

A run can take as much memory as the float weights, which is more than the rest of an export.
"""


def run_once(draft: Draft, runner: Runner) -> None:
    """Raises if the file fails on zeros, unless the model fails on them too."""
    if sum(math.prod(w.shape) for w in draft.program.model.weights) > _MOST_WEIGHTS:
        return
    inputs = _zeros(draft.program, draft.example_shapes)
    try:
        runner(inputs)
    except (ExportError, tf.errors.OpError):
        if _accepts(draft.program, inputs):
            raise


def _zeros(program: Program, shapes: Sequence[Any]) -> list[np.ndarray]:
    """Returns zeros for each input. Without a shape in `shapes`, free sizes get a default."""
    inputs = []
    for spec, given in itertools.zip_longest(program.input_specs, shapes):
        zero = "0" if spec.dtype == tf.string else 0
        inputs.append(np.full(given or _sized(spec, _USUAL_SIZE), zero, spec.dtype.as_numpy_dtype))
    return inputs


def _sized(spec: tf.TensorSpec, size: int) -> list[int]:
    return [n or (size if axis else 1) for axis, n in enumerate(spec.shape)]


def random_inputs(draft: Draft, generator: np.random.Generator) -> list[np.ndarray]:
    """Returns random inputs in the file's dtypes, each spanning the range it is meant to take."""
    program = draft.program
    trials = [[_sized(spec, size) for spec in program.input_specs] for size in _GOLDEN_SIZES]
    shapes = trials[0]
    if trials[0] != trials[1]:
        taken = (own for own in trials if _accepts(program, _zeros(program, own)))
        shapes = next(taken, [list(x.shape) for x in _zeros(program, draft.example_shapes)])

    def draw(ranges: Sequence[Any]) -> list[np.ndarray]:
        return list(map(functools.partial(_random, generator), draft.inputs, shapes, ranges))

    inputs = draw(draft.input_ranges)
    has_ids = any(isinstance(ends, Ids) for ends in draft.input_ranges)
    if has_ids and not _accepts(
        program, program.as_inputs(list(map(Port.decode, draft.inputs, inputs)))
    ):
        # The model derives out-of-range ids from these. The ids 0 and 1 are valid in any table.
        return draw([Ids(0, 1) if isinstance(ends, Ids) else ends for ends in draft.input_ranges])
    return inputs


def _random(generator: np.random.Generator, port: Port, shape: Any, ends: Any) -> np.ndarray:
    if port.dtype == "bool":
        return generator.random(shape) > 0.25  # Most positions of a mask are valid.
    if np.dtype(port.dtype).kind == "f":
        low, high = ends or (-2, 2)
        values = low + np.subtract(high, low) * generator.random(shape)
        return np.asarray(np.rint(values) if isinstance(ends, Ids) else values, port.dtype)
    if port.scale and not isinstance(ends, Ids):
        ends = port.limits
    low, high = (np.clip(end, *port.limits).astype(np.int64) for end in ends or (0, 1))
    return generator.integers(np.minimum(low, high), np.maximum(low, high) + 1, shape).astype(
        port.dtype
    )


def at_other_sizes(program: Program, inputs: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Yields the inputs cut or repeated along their free axes, to sizes that the model takes."""
    specs = program.input_specs

    def resized(x: np.ndarray, spec: tf.TensorSpec, change: Callable[[int], int]) -> np.ndarray:
        x = x[: spec.shape[0] or 1]
        for axis in (axis for axis in range(1, x.ndim) if spec.shape[axis] is None):
            x = x.take(range(max(change(x.shape[axis]), 1)), axis, mode="wrap")
        return x

    if any(None in list(spec.shape)[1:] for spec in specs):
        pairs = list(zip(inputs, specs, strict=True))
        trials = ([resized(*pair, change) for pair in pairs] for change in _CHANGES_OF_SIZE)
        yield from itertools.islice((own for own in trials if _accepts(program, own)), _OTHER_SIZES)


def _accepts(program: Program, inputs: list[Any]) -> bool:
    try:
        outputs = program(QUICK, list(map(tf.constant, inputs)))
    except (ValueError, tf.errors.OpError):
        return False
    return all(0 not in y.shape for y in outputs)
