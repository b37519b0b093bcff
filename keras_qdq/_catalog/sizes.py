"""Layers for what traced code computes from free sizes: positions, causal masks and reshapes."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog import recipes
from keras_qdq._catalog.parts import Primitive, Tensor
from keras_qdq._catalog.registry import add_classes
from keras_qdq._catalog.rows import Range, Row
from keras_qdq._graph.shapes import product
from keras_qdq._saving import serializable


class _Recorded(Primitive):
    """Runs a size recipe, stored as JSON in `recipe`, on its input and on the `others`."""

    fields: tuple[str, ...] = ("recipe", "shape", "result_type")

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})

    def call(self, inputs: tf.Tensor, others: Any = ()) -> tf.Tensor:
        y = recipes.run(json.loads(self.recipe), [inputs, *others])
        y.set_shape(self.shape)
        return y

    def compute_output_spec(self, inputs: Any, others: Any = ()) -> keras.KerasTensor:
        return keras.KerasTensor(self.shape, self.result_type)


@serializable
class FromSizes(_Recorded):
    """Computes a tensor from only the sizes of its inputs."""

    @property
    def is_constant(self) -> bool:
        return all(step["op"] != "Operand" for step in json.loads(self.recipe))

    @property
    def is_exact(self) -> bool:
        """Whether every runtime gets the same values."""
        return self.is_constant or not keras.backend.is_float_dtype(self.result_type)

    def call(self, inputs: tf.Tensor, others: Any = ()) -> tf.Tensor:
        if not self.is_constant:
            return super().call(inputs, others)
        # Compute the constant here, so that no runtime computes it with different arithmetic.
        with tf.init_scope():
            return super().call(inputs)


@serializable
class ToSizes(_Recorded):
    """Reshapes, slices or repeats its first input, according to the sizes of its other inputs."""


@serializable
class WithSizes(_Recorded):
    """Runs an operation that has a free size among its settings and does more than move values."""


add_classes(Row(reads_sizes_only=True), FromSizes)
add_classes(Row(Range.OPERANDS, reads_first_only=True), ToSizes)


class SizeOf(NamedTuple):
    """The size of a tensor along an axis, whether or not that is known yet."""

    tensor: Tensor
    axis: int


def sizes_of(x: Tensor) -> list[SizeOf]:
    return [SizeOf(x, axis) for axis in range(len(x.shape))]


def reshaped(x: Tensor, sizes: Sequence[int | SizeOf]) -> Tensor:
    """Reshapes `x`. Unlike `keras.ops.reshape`, it takes several free sizes. One may be -1."""
    known = [n.tensor.shape[n.axis] if isinstance(n, SizeOf) else n for n in sizes]
    if known.count(None) + known.count(-1) <= 1:
        return keras.ops.reshape(x, [-1 if n is None else n for n in known])
    free = {at: n for at, n in enumerate(sizes) if isinstance(n, SizeOf) and known[at] is None}
    numbers = {at: recipes.operand(1 + n, own.axis) for n, (at, own) in enumerate(free.items())}
    steps = [numbers.get(at) or recipes.constant(np.int32(n)) for at, n in enumerate(known)]
    count = len(steps)
    steps += [recipes.step("Pack", [[n, 0] for n in range(count)]), recipes.operand(0)]
    steps.append(recipes.step("Reshape", [count + 1, 0], [count, 0]))
    shape = tuple(None if n == -1 else n for n in known)
    layer = ToSizes(recipe=json.dumps(steps), shape=shape, result_type=x.dtype)
    return layer(x, [own.tensor for own in free.values()])


def flags_like(x: Tensor) -> Tensor:
    """Returns True in the shape of `x`."""
    steps = [recipes.operand(0), recipes.step("Shape", [0, 0]), recipes.constant(True)]
    steps.append(recipes.step("Fill", [1, 0], [2, 0]))
    return FromSizes(recipe=json.dumps(steps), shape=x.shape, result_type="bool")(x)


def with_merged_axes(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Moves `axes` to the end and merges them. Returns the result and the inverse function."""
    order = [axis for axis in range(len(x.shape)) if axis not in axes] + list(axes)
    is_in_order = order == sorted(order)
    moved = x if is_in_order else keras.ops.transpose(x, order)
    merged = product(moved.shape[-len(axes) :]) or -1

    def restore(y: Tensor) -> Tensor:
        y = y if len(axes) == 1 else reshaped(y, sizes_of(moved))
        return y if is_in_order else keras.ops.transpose(y, np.argsort(order).tolist())

    rows = moved if len(axes) == 1 else reshaped(moved, [*sizes_of(moved)[: -len(axes)], merged])
    return rows, restore
