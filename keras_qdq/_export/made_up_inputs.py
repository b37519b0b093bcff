"""Inputs that the user has not given: zeros, random values, and data at other sizes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._export.backend import Draft, Runner
from keras_qdq._export.program import Program
from keras_qdq._export.result import ExportError
from keras_qdq._running import QUICK

_USUAL_SIZE = 32
_CHANGES_OF_SIZE = (lambda n: n + 1, lambda n: n - 2, lambda n: n // 2, lambda n: 2 * n)
"""Padding and pooling depend on a size's remainder. Some models take only multiples of a stride."""
_OTHER_SIZES = 2
_MOST_WEIGHTS = 100_000_000
"""A run takes up to the float weights' memory, which is more than all the rest of an export."""


def run_once(draft: Draft, runner: Runner) -> None:
    """Raises if the file fails on zeros, unless the model fails on them too."""
    if sum(math.prod(w.shape) for w in draft.program.model.weights) > _MOST_WEIGHTS:
        return
    inputs = _zeros(draft.program, draft.example_shapes)
    try:
        runner(inputs)
    except (ExportError, tf.errors.OpError):
        if _takes(draft.program, inputs):
            raise


def _zeros(program: Program, shapes: Sequence[Any]) -> list[np.ndarray]:
    """An input without a shape in `shapes` gets one sample of a usual size."""
    inputs = []
    for spec, given in itertools.zip_longest(program.input_specs, shapes):
        shape = given or [n or (_USUAL_SIZE if axis else 1) for axis, n in enumerate(spec.shape)]
        zero = "0" if spec.dtype == tf.string else 0
        inputs.append(np.full(shape, zero, spec.dtype.as_numpy_dtype))
    return inputs


def random_inputs(draft: Draft, generator: np.random.Generator) -> list[np.ndarray]:
    """Returns inputs in the file's own types, which span the range that each is meant to take."""
    program, inputs = draft.program, []
    blanks = _zeros(program, ())
    if any(None in port.shape[1:] for port in draft.inputs) and not _takes(program, blanks):
        blanks = _zeros(program, draft.example_shapes)
    for port, blank, ends in zip(draft.inputs, blanks, draft.input_ranges, strict=True):
        if port.scale:
            ends = np.iinfo(port.dtype).min, np.iinfo(port.dtype).max
        low, high = ends or ((-2, 2) if port.dtype == "float32" else (0, 1))
        values = low + np.subtract(high, low) * generator.random(blank.shape)
        if port.dtype == "bool":
            values = values > 0.25  # Most positions of a mask are valid.
        elif np.dtype(port.dtype).kind in "iu":
            values = np.rint(values).clip(np.iinfo(port.dtype).min, np.iinfo(port.dtype).max)
        inputs.append(values.astype(port.dtype))
    return inputs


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
        yield from itertools.islice((own for own in trials if _takes(program, own)), _OTHER_SIZES)


def _takes(program: Program, inputs: list[Any]) -> bool:
    try:
        outputs = program(QUICK, list(map(tf.constant, inputs)))
    except (ValueError, tf.errors.OpError):
        return False
    return all(0 not in y.shape for y in outputs)
