"""Inputs that the user has not given: zeros to run each file once, and data at other sizes."""

import itertools
import math
from collections.abc import Callable, Iterator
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
    specs, inputs = draft.program.input_specs, []
    for spec, example in itertools.zip_longest(specs, draft.example_shapes):
        shape = example or [n or (_USUAL_SIZE if axis else 1) for axis, n in enumerate(spec.shape)]
        inputs.append(
            np.full(shape, "0" if spec.dtype == tf.string else 0, spec.dtype.as_numpy_dtype)
        )
    try:
        runner(inputs)
    except (ExportError, tf.errors.OpError):
        if _takes(draft.program, inputs):
            raise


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
