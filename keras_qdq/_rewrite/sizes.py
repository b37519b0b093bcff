"""Traces code that reads free sizes, as in `arange(shape(x)[1])`.

A symbolic tensor has None for such a size. Here `ops.shape` returns a placeholder of a scratch
graph instead, as it would in `fit`, so whatever the code computes from the size is in that graph
too. Where the result meets a symbolic tensor, the ops that computed it become a layer.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog import recipes, registry
from keras_qdq._catalog.linear import passing_axes
from keras_qdq._catalog.moving import RepeatBatch
from keras_qdq._catalog.parts import CannotExpand
from keras_qdq._catalog.recipes import Recipe
from keras_qdq._catalog.rows import Range
from keras_qdq._catalog.sizes import FromSizes, ToSizes, WithSizes
from keras_qdq._internals import keras_api, tf_api
from keras_qdq._rewrite.batch_size import STAND_IN
from keras_qdq._rewrite.branches import settings
from keras_qdq._rewrite.graph import substitute, tensors_in
from keras_qdq._rewrite.rehearsal import run_on_placeholders

_FILLS = {"ZerosLike": 0.0, "OnesLike": 1.0, "FullLike": None}
_LARGEST_CONSTANT = 4096
"""A saved model lists every value of a constant, so a larger constant stays a size recipe."""


class SizeTracer:
    """Intercepts Keras calls during a trace, and turns computations on free sizes into layers.

    If `batch` is given, it has the stand-in batch size, and that is the only free size.
    """

    def __init__(self, anchor: keras.KerasTensor, batch: keras.KerasTensor | None) -> None:
        self._anchor, self._batch = anchor, batch
        self._results: dict[Any, Any] = {}
        """The cached outputs of inner custom layers, which are the same in both modes."""
        self._read_from: dict[tf.Operation, tuple[keras.KerasTensor, int | None]] = {}
        """For each placeholder, the tensor that it stands for, or whose axis it is the size of."""
        self._lifted: dict[Any, Any] = {}
        self._fills: dict[Any, tuple[keras.KerasTensor, Any]] = {}
        self._stands_for_none: list[keras.KerasTensor] = []

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        hooks = keras_api.Hooks(self._shape, self._operation, self._layer, self._layer_spec)
        with tf_api.scratch_graph() as self._graph, keras_api.intercepting(hooks, self._is_active):
            yield

    def _is_active(self) -> bool:
        """Whether to intercept calls: not while Keras finds an output shape in another graph."""
        return tf.compat.v1.get_default_graph() is self._graph

    def _shape(self, original: Callable[..., Any], x: Any) -> Any:
        if not isinstance(x, keras.KerasTensor):
            return original(x)
        return tuple(self._size(x, axis, size) for axis, size in enumerate(x.shape))

    def _size(self, x: keras.KerasTensor, axis: int, size: int | None) -> Any:
        if size is None:
            return self._placeholder(x, axis)
        if self._batch is None or not size or size % STAND_IN:
            return size
        return self._placeholder(self._batch, 0) * (size // STAND_IN)

    def _placeholder(self, x: keras.KerasTensor, axis: int | None = None) -> tf.Tensor:
        dtype, shape = (x.dtype, x.shape) if axis is None else (tf.int32, ())
        placeholder = tf.compat.v1.placeholder(dtype, shape)
        self._read_from[placeholder.op] = x, axis
        return placeholder

    def _layer(
        self, original: Callable[..., Any], layer: keras.Layer, /, *args: Any, **kwargs: Any
    ) -> Any:
        # A layer whose weights are symbols can take constants. Any other layer with weights would
        # read its variables.
        needs_symbols = bool(layer.weights) and not tensors_in(list(vars(layer).values()))
        needs_symbols &= not tensors_in((args, kwargs))
        lift = self.as_symbol if needs_symbols else self.lift
        args, kwargs = keras.tree.map_structure(lift, (args, kwargs))
        outputs = original(layer, *args, **kwargs)
        missing = set(map(id, self._stands_for_none))
        return substitute(outputs, lambda y: None if id(y) in missing else y)

    def _operation(
        self, original: Callable[..., Any], operation: keras.Operation, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls an operation, which may have a size among its settings or its slice positions."""
        name, row = registry.operation_name(operation), registry.row_of(operation)
        if name in _FILLS and not tensors_in(args[1:]):
            return self._filled(args[0], (*args[1:], _FILLS[name])[0], operation.dtype)
        if name == "Where" and len(args) == 3:
            args = args[0], self._as_fill(args[1], args[2]), self._as_fill(args[2], args[1])
        positions = args[1:] if row and row.slices else ()
        if self._batch is None and self._has_free_size((settings(operation), positions)):
            return self._with_free_sizes(operation, args, kwargs)
        vars(operation).update(self._as_numbers(settings(operation)))
        args = (args[0], *self._as_numbers(positions)) if positions else args
        args, kwargs = keras.tree.map_structure(self.lift, (args, kwargs))
        return original(operation, *args, **kwargs)

    def _filled(self, like: keras.KerasTensor, value: Any, dtype: str | None) -> tf.Tensor:
        sizes = [self._size(like, axis, size) for axis, size in enumerate(like.shape)]
        y = tf.fill(sizes, tf.cast(value, dtype or like.dtype))
        self._fills[y.ref()] = like, value
        return y

    def _as_fill(self, x: Any, other: Any) -> Any:
        """Returns the fill number if `x` is like `zeros_like(other)`, as it broadcasts the same."""
        like, value = self._fills.get(x.ref(), (None, x)) if tf.is_symbolic_tensor(x) else (None, x)
        return value if like is other else x

    def _layer_spec(
        self, original: Callable[..., Any], layer: keras.Layer, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Returns a layer's symbolic outputs. A custom layer is run to find their shapes.

        Nothing has tested the shapes that a custom layer declares, or inherits from its base class.
        """
        if count := passing_axes(layer):
            x, y = tensors_in((args, kwargs))[0], original(layer, *args, **kwargs)
            return keras.KerasTensor(x.shape[:count] + y.shape[count:], y.dtype)
        if not registry.is_custom(layer):
            return original(layer, *args, **kwargs)
        given = (args, {name: value for name, value in kwargs.items() if name != "training"})
        specs = substitute(given, lambda x: f"{x.shape} {x.dtype} {keras_api.get_mask(x) is None}")
        key = id(layer), repr(specs)
        if key not in self._results:
            self._results[key] = run_on_placeholders(layer, args, kwargs).outputs
        return keras.tree.map_structure(self._spec, self._results[key])

    def _spec(self, y: Any) -> keras.KerasTensor:
        if y is None:  # A node of a Keras graph has only tensors for outputs.
            self._stands_for_none.append(keras.KerasTensor((), "bool"))
            return self._stands_for_none[-1]
        if not tf.is_tensor(y):
            raise CannotExpand(f"a layer inside it returns a {type(y).__name__}, and not a tensor")
        return keras.KerasTensor(y.shape, y.dtype.name)

    def lift(self, value: Any) -> Any:
        """Converts a tensor of the scratch graph to a constant, or else to a symbolic tensor."""
        if not tf.is_symbolic_tensor(value):
            return value
        if value.ref() not in self._lifted:
            self._lifted[value.ref()] = self._lift(value)
        return self._lifted[value.ref()]

    def as_symbol(self, value: Any) -> Any:
        """Does what `lift` does, but turns constants into symbolic tensors too."""
        lifted = self.lift(value)
        if isinstance(lifted, keras.KerasTensor) or not hasattr(lifted, "shape"):
            return lifted
        tensor = tf.constant(np.asarray(value)) if value is lifted else tf.identity(value)
        recipe, _ = self._recipe(tensor)
        return self._record(FromSizes, recipe, [], lifted)

    def _lift(self, value: tf.Tensor) -> Any:
        recipe, tensors = self._recipe(value)
        if tensors and self._batch is None:
            return self._record(FromSizes, recipe, tensors, value)
        recipe, result = _for_batch_of(1, recipe)
        if tensors:
            _, pair = _for_batch_of(2, self._recipe(value)[0])
            if result.shape[:1] != [1] or not np.array_equal(pair, np.repeat(result, 2, 0)):
                raise CannotExpand("it computes with the batch size")
        if math.prod(result.shape) > _LARGEST_CONSTANT:
            result = self._record(FromSizes, recipe, [], result)
        return RepeatBatch(dtype=value.dtype.name)(result, self._batch) if tensors else result

    def _recipe(
        self, result: tf.Tensor, first: keras.KerasTensor | None = None
    ) -> tuple[Recipe, list[keras.KerasTensor]]:
        """Returns the size recipe for `result`, and the symbolic tensors that the recipe reads."""
        captured = {inner.op: outer for outer, inner in self._graph.captures}
        tensors, given = {} if first is None else {id(first): first}, {}
        for op in recipes.behind(result):
            if op in self._read_from:
                x, axis = self._read_from[op]
                given[op] = recipes.operand(list(tensors | {id(x): x}).index(id(x)), axis)
                tensors[id(x)] = x
            elif op in captured and captured[op].dtype == tf.resource:
                raise CannotExpand("it draws random numbers, or reads state outside of the graph")
            elif op in captured:
                given[op] = recipes.constant(captured[op])
        return recipes.write_down(result, given), list(tensors.values())

    def _record(self, cls: type, recipe: Recipe, tensors: list[Any], like: tf.Tensor) -> Any:
        first, *others = tensors or [self._anchor]
        layer = cls(recipe=json.dumps(recipe), shape=tuple(like.shape), result_type=like.dtype.name)
        return layer(first, **({"others": others} if others else {}))

    def _has_free_size(self, structure: Any) -> bool:
        found: list[tf.Tensor] = []
        _map_sizes(found.append, structure)
        return any(op in self._read_from for size in found for op in recipes.behind(size))

    def _as_numbers(self, structure: Any) -> Any:
        def number(size: tf.Tensor) -> Any:
            recipe, tensors = self._recipe(size)
            value, unit = (_for_batch_of(n, recipe)[1].numpy() for n in (STAND_IN, 1))
            if tensors and np.any((value != unit) & (value != unit * STAND_IN)):
                raise CannotExpand("it computes with the batch size")
            return value.tolist()

        return _map_sizes(number, structure)

    def _with_known_rest(self, shape: tuple[int | None, ...], sizes: list[Any]) -> list[Any]:
        """Works out the -1 of `(batch, length, -1, 8)`, where the free axes stay as they are."""
        free = [n for n, size in enumerate(sizes) if self._has_free_size(size)]
        axes = [self._read_from.get(sizes[n].op, (None, None))[1] for n in free]
        known = self._as_numbers([size for n, size in enumerate(sizes) if n not in free])
        if -1 not in known or not free == axes == [n for n, size in enumerate(shape) if not size]:
            return sizes
        rest = math.prod(filter(None, shape)) // -math.prod(known)
        return [rest if isinstance(size, int) and size == -1 else size for size in sizes]

    def _with_free_sizes(self, operation: keras.Operation, args: Any, kwargs: Any) -> Any:
        x, row = args[0], registry.row_of(operation)
        if registry.operation_name(operation) == "Reshape" and not tf.is_tensor(operation.newshape):
            operation.newshape = self._with_known_rest(x.shape, list(operation.newshape))
            sizes = [-1 if self._has_free_size(n) else n for n in operation.newshape]
            if (sizes := self._as_numbers(sizes)).count(-1) == 1:
                return keras.ops.reshape(x, sizes)
        only_moves = row and row.range is Range.OPERANDS and not row.makes_values
        only_moves = only_moves and len(tensors_in((args, kwargs))) == 1
        only_moves = only_moves and kwargs.get("constant_values") in (None, 0)
        args, kwargs = substitute((args, kwargs), self._placeholder)

        def record(y: tf.Tensor) -> keras.KerasTensor:
            first = x if isinstance(x, keras.KerasTensor) else None
            return self._record(ToSizes if only_moves else WithSizes, *self._recipe(y, first), y)

        return keras.tree.map_structure(record, operation.call(*args, **kwargs))


def _for_batch_of(size: int, recipe: Recipe) -> tuple[Recipe, tf.Tensor]:
    """Returns the size recipe with `size` for each size that it reads, and its result."""
    fixed = recipes.for_size(recipe, size)
    with tf.init_scope():
        return fixed, recipes.run(fixed)


def _map_sizes(function: Callable[[tf.Tensor], Any], structure: Any) -> Any:
    """Replaces the tensors of the scratch graph, also inside slices."""

    def replace(value: Any) -> Any:
        if isinstance(value, slice):
            return slice(*map(replace, (value.start, value.stop, value.step)))
        return function(value) if tf.is_symbolic_tensor(value) else value

    return keras.tree.map_structure(replace, structure)
