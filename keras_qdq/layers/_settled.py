"""Settled inference: every quantizer is known to round, and no gradient is wanted.

A traced function has to be ready for more: a switch may be turned off later, and a caller may
differentiate it. So in general an exact layer call computes the float simulation too. `predict` and
`evaluate` look at the switches before they run, and then use a trace that has only the device's
arithmetic.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from keras_qdq._internals import tf_api
from keras_qdq.ops._arithmetic import tangent
from keras_qdq.ops._products import Coding

_Value = TypeVar("_Value")
_known = contextvars.ContextVar[dict[Any, Any] | None]("known", default=None)


@contextlib.contextmanager
def settled(holds: bool = True) -> Iterator[None]:
    """Declares that all quantizers round and no range changes, within this context."""
    token = _known.set({} if holds else None)
    try:
        yield
    finally:
        _known.reset(token)


def is_settled() -> bool:
    return _known.get() is not None and not tf_api.is_recording_gradients()


def once_if_settled(key: Any, compute: Callable[[], _Value]) -> _Value:
    """Returns `compute()`, cached for each graph in settled inference.

    The result must depend only on ranges.
    """
    if (known := _known.get()) is None:
        return compute()
    graph = tf_api.current_graph()
    if (graph, key) not in known:
        known[graph, key] = compute()
    return known[graph, key]


def are_rounding(*codings: Coding) -> tf.Tensor:
    # Grappler miscompiles a stack of equal tensors, unless they are the first output of their op.
    return functools.reduce(tf.minimum, (coding.scale for coding in codings)) > 0


class Exact(NamedTuple):
    """A result as the device computes it, on the grid of its quantizer."""

    values: tf.Tensor
    codings: tuple[Coding, ...]
    """The grids of the inputs and output. `values` is valid only if all of them are in use."""

    def instead_of(self, simulate: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Returns the values, with the gradient of the simulation."""
        if is_settled():
            return self.values
        simulated = simulate()
        return tf.where(are_rounding(*self.codings), self.values + tangent(simulated), simulated)
