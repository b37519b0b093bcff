"""The ranges of a whole model, read and moved as one vector in each training call.

A range is two numbers, and its upkeep takes some fifty tiny ops. Repeated for each quantizer, those
ops would take most of the time of tracing a model, and XLA would compile a dozen kernels for them.
"""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq._internals import tf_api
from keras_qdq.layers._observers import take_in
from keras_qdq.ops import _layer_ops as ops
from keras_qdq.ops._bounds import from_extremes
from keras_qdq.ops._sharing import shared_under_xla

_current = contextvars.ContextVar["RangeBatch | None"]("range_batch", default=None)


class RangeBatch:
    """Collects the updates of per-tensor activation ranges, and applies them after the call."""

    def __init__(self, find_quantizers: Callable[[], list[Any]]) -> None:
        self.graph = tf_api.current_graph()
        self._find_quantizers = find_quantizers
        self._seen: dict[Any, tuple[tf.Tensor, tf.Tensor]] = {}
        self.grids: dict[Any, tuple[tf.Tensor, tf.Tensor]] = {}
        """The scale and the zero point of each quantizer, once `grid_of` has been asked."""

    def note(self, quantizer: Any, seen: tf.Tensor, observe: tf.Tensor) -> None:
        """Records the extremes of a batch. They are ignored if `observe` is 0.

        `seen` holds bounds. Once `grid_of` has been called, it holds what `round_and_observe`
        returns instead.
        """
        if quantizer in self._seen:
            seen = (tf.maximum if self.grids else ops.unite)(self._seen[quantizer][0], seen)
        self._seen[quantizer] = seen, observe

    def grid_of(self, quantizer: Any) -> tuple[tf.Tensor, tf.Tensor] | None:
        """Returns a quantizer's scale and zero point. The scale is 0 while it is off or empty."""
        if not self.grids:
            self._find_grids()
        return self.grids.get(quantizer)

    def _find_grids(self) -> None:
        by_element = collections.defaultdict(list)
        for quantizer in self._find_quantizers():
            if quantizer.built and quantizer.axis is None:
                by_element[quantizer.format.element].append(quantizer)
        for element, members in by_element.items():
            bounds = tf.stack([quantizer.bounds_in_use() for quantizer in members], -1)
            enabled = tf.stack([tf.convert_to_tensor(quantizer.enabled) for quantizer in members])
            grid = _grids(bounds, enabled, element)
            self.grids.update(zip(members, zip(*map(tf.unstack, grid), strict=True), strict=True))

    def finish(self) -> None:
        by_observer = collections.defaultdict(list)
        for quantizer in self._seen:
            by_observer[quantizer.observer_settings()].append(quantizer)
        for settings, members in by_observer.items():
            columns = [(*self._seen[q], q.bounds, q.history) for q in members]
            seen, observe, *state = map(_stacked, zip(*columns, strict=True))
            moved = (
                tf.unstack(own, axis=-1)
                for own in _moved(seen, observe, state, settings, bool(self.grids))
            )
            for quantizer, bounds, history in zip(members, *moved, strict=True):
                quantizer.move_range(bounds, history)


@shared_under_xla
def _grids(bounds: tf.Tensor, enabled: tf.Tensor, element: IntType) -> tuple[tf.Tensor, tf.Tensor]:
    return ops.grid(unless_idle(bounds, enabled), element)


@shared_under_xla
def _moved(seen: tf.Tensor, observe: tf.Tensor, state: Any, settings: Any, is_reach: bool) -> Any:
    seen = from_extremes(-seen[0], seen[1]) if is_reach else seen
    return take_in(seen * observe, *state, *settings)


def unless_idle(bounds: tf.Tensor, enabled: Any) -> tf.Tensor:
    """Returns bounds that round nothing where a quantizer is off, or its range is still blank."""
    return tf.where((enabled > 0) & ~ops.is_blank(bounds), bounds, 0.0)


@contextlib.contextmanager
def batching_ranges(find_quantizers: Callable[[], list[Any]]) -> Iterator[None]:
    """Wraps a model's call, and moves all ranges together when the call ends."""
    token = _current.set(batch := RangeBatch(find_quantizers))
    try:
        yield
    finally:
        _current.reset(token)
    batch.finish()


def current_batch() -> RangeBatch | None:
    """Returns the open `RangeBatch`, or None inside a branch or loop, which tensors can't leave."""
    batch = _current.get()
    return batch if batch and batch.graph is tf_api.current_graph() else None


def _stacked(values: Any) -> tf.Tensor:
    return tf.stop_gradient(tf.stack(list(map(tf.convert_to_tensor, values)), -1))
