"""Which layer each op of a TensorFlow graph comes from."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._graph import Origin
from keras_qdq._internals import keras_api
from keras_qdq._schemes import stored_activations
from keras_qdq.layers._block import QuantizedBlock
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._plan import Arithmetic
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._recurrence import Recurrence


def path_of(operation: keras.Operation) -> str:
    """Returns the name by which the user knows a layer or an operation."""
    if isinstance(operation, Recurrence):
        return operation.step.path
    return operation.source_path() if isinstance(operation, Quantized) else str(operation.name)


class Origins:
    """Makes the layers of export's own copy of a model note when they run."""

    def __init__(self, model: keras.Model, operations: set[keras.Operation]) -> None:
        layers = layers_of(model, keras.Layer)
        # In a model that rounds no activation, a layer without a wrapper is meant to be float.
        is_all_float = not any(isinstance(layer, FakeQuant) for layer in layers)
        self.current = Origin(model.name, is_float_wanted=is_all_float)
        self._graph: tf.Graph | None = None
        self._changes: list[tuple[int, Origin]] = []
        wrappers = [layer for layer in layers if isinstance(layer, Quantized)]
        wrapped = {id(part) for w in wrappers for part in (w.layer, *keras_api.sublayers(w.layer))}
        for operation in (*layers, *operations):
            if isinstance(operation, Quantized):
                self._watch(operation, _origin_of(operation))
            elif id(operation) not in wrapped:
                self._watch(operation, self.current._replace(layer=path_of(operation)))

    def _watch(self, operation: keras.Operation, origin: Origin) -> None:
        def noting(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            outer = self._change_to(origin)
            try:
                return method(*args, **kwargs)
            finally:
                self._change_to(outer)

        for name in ("call", "compute_mask") if isinstance(operation, keras.Layer) else ("call",):
            method = getattr(operation, name)
            if hasattr(method, "python_function") and layers_of(operation, Quantized):
                method = method.python_function  # A `tf.function` would hide the layers inside.
            vars(operation)[name] = functools.wraps(method)(functools.partial(noting, method))

    def _change_to(self, origin: Origin) -> Origin:
        before, self.current = self.current, origin
        if self._graph is not None:
            self._changes.append((self._graph.version, origin))
        return before

    @contextlib.contextmanager
    def following(self, graph: tf.Graph) -> Iterator[dict[tf.Operation, Origin]]:
        """Yields a dict that holds the origin of each op of `graph` once the block has ended."""
        self._graph, self._changes = graph, [(-1, self.current)]
        found: dict[tf.Operation, Origin] = {}
        try:
            yield found
        finally:
            self._graph = None
        versions = [version for version, _ in self._changes]
        for number, op in enumerate(graph.get_operations(), 1):  # The version counts the ops.
            found[op] = self._changes[bisect.bisect_left(versions, number) - 1][1]


def _origin_of(wrapper: Quantized) -> Origin:
    plan, placement = wrapper.plan, wrapper.placement
    is_integer = plan.arithmetic is Arithmetic.INTEGER
    is_wanted = placement.float_by_rule if placement.float_reason else not is_integer
    if isinstance(wrapper, QuantizedBlock):
        is_wanted = not any(stored_activations(inner.scheme) for inner in wrapper.inner)
    may_be_integer = is_integer and not plan.is_opaque
    return Origin(wrapper.source_path(), may_be_integer, is_wanted, placement.prepares_input)
