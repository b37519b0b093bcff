"""The range of an activation: observing it, sharing it, and rounding to it."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_qdq._formats import Format, IntType
from keras_qdq._internals import keras_api
from keras_qdq._saving import split_store
from keras_qdq.layers import _replicas
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.ops import _layer_ops as ops
from keras_qdq.ops._types import NO_CLAMP, Clamp

step_ranges: contextvars.ContextVar[dict["ActivationQuantizer", tf.Tensor] | None] = (
    contextvars.ContextVar("step_ranges", default=None)
)
"""Set in a loop over time. Quantizers then note here what they see, and leave their bounds."""
_shared_bounds: contextvars.ContextVar[dict[Any, tf.Tensor] | None] = contextvars.ContextVar(
    "shared_bounds", default=None
)


@contextlib.contextmanager
def steady_ranges() -> Iterator[None]:
    """For code that sets no range. A shared one is then united once, and not for each member."""
    token = _shared_bounds.set({})
    try:
        yield
    finally:
        _shared_bounds.reset(token)


class Pending(NamedTuple):
    """A tensor whose epilogue, `clip(x * gain + offset, *clamp)`, is left to its quantizer."""

    x: tf.Tensor
    affine: ops.Affine | None = None
    clamp: Clamp = NO_CLAMP

    def value(self) -> tf.Tensor:
        """After the epilogue, with no rounding."""
        if self.affine is None and self.clamp == NO_CLAMP:
            return self.x
        x, affine, clamp = self
        any_grid = tf.zeros(2), IntType.of_width(8)
        return ops.quantize(x, *any_grid, enabled=0.0, affine=affine, clamp=clamp).y


@dataclasses.dataclass(eq=False)
class Sharing:
    """How a quantizer's grid depends on more than its own data. The wrappers' links set this."""

    group: list["ActivationQuantizer"]
    """The quantizers, this one among them, whose ranges are united into one grid."""
    observes: bool = True
    """False if the range is fixed by the operation, or comes from the rest of the group."""
    headroom: float = 0.0
    """How far the grid reaches below the lowest value."""


@dataclasses.dataclass(eq=False)
class Arrival:
    """What a quantizer that is a layer of a graph has found there. Keras does not track it."""

    source: Any = None
    """That of its input, if this lies on a grid already. See `_links`."""
    reader: str | None = None
    """The path of the layer for which `quantize_model` has added it. This is not saved."""


class ActivationQuantizer(Quantizer):
    """In training, each batch moves the bounds after it has been rounded to them.

    "ema" takes `bounds * momentum + batch * (1 - momentum)`, and "minmax" the union of the two.
    """

    def __init__(
        self, fmt: Format, learn_range: bool, observer: str, momentum: float, **kwargs: Any
    ) -> None:
        super().__init__(fmt, learn_range, **kwargs)
        self.observer: str = observer
        self.momentum: float = float(momentum)
        self.sharing: Sharing = Sharing([self])
        # Training does not round final probabilities: a loss takes their logarithm.
        self.feeds_loss: bool = False
        self.target_name: str | None = None
        self.arrival = Arrival()

    def apply(self, pending: Pending, training: bool) -> tf.Tensor:
        """Runs the epilogue, observes and rounds, in one pass."""
        if training and not self.trainable:
            self._warn_if_idle()
        noted = step_ranges.get() if training else None
        if noted is not None and self.num_bits > 8 and not self.sharing.observes:
            return pending.value()  # A gate can't clip, and rounding it this finely is only slow.
        bounds, (x, affine, clamp) = self.learned_bounds(), pending
        enabled = 0.0 if training and self.feeds_loss else self.enabled
        quantize = functools.partial(self._quantize, x, enabled=enabled, affine=affine, clamp=clamp)
        if not (training and self.trainable and self.sharing.observes):
            return quantize(bounds).y
        _shared_bounds.set(None)  # A layer that always trains may move a range at any time.
        observe = tf.convert_to_tensor(self.live)
        if self.learn_range:  # It needs data to start from, and gets no gradient while disabled.
            is_blank = tf.reduce_any(ops.is_blank(bounds))
            observe *= tf.where(is_blank, 1.0, 1 - enabled)
        if noted is not None:
            y, noted[self], *_ = quantize(bounds, observe=observe, momentum=0.0)
            return y
        momentum = self.momentum if self.observer == "ema" else None
        if _replicas.are_several():
            seen = quantize(tf.zeros(bounds.shape), enabled=0.0, observe=observe)
            merged = _replicas.update_bounds(self.bounds, seen.bounds, observe, momentum)
            return quantize(tf.where(observe > 0, merged, bounds)).y
        result = quantize(bounds, observe=observe, momentum=momentum)
        self.bounds.assign(result.bounds)
        return result.y

    def share_with(self, other: "ActivationQuantizer") -> None:
        """Gives the two, and all that already share with either, one grid."""
        group, joining = self.sharing.group, other.sharing.group
        if group is not joining:
            group.extend(joining)
            for member in joining:
                member.sharing.group = group

    def has_range(self) -> bool:
        """Whether it rounds at all. Until it has seen data, it passes its input through."""
        with tf.init_scope():
            group = self.sharing.group
            return self.built and any(np.any(member.bounds.numpy()) for member in group)

    def freeze(self) -> None:
        super().freeze()
        self._warn_if_idle()

    def _warn_if_idle(self) -> None:
        if not (keras_api.in_stateless_scope() or self.has_range()):
            warn_of_idle_ranges([self.path or self.name])

    def snap(self, x: tf.Tensor) -> tf.Tensor:
        """`x` on the grid as it stands."""
        return self._quantize(x, self.learned_bounds()).y

    def clips(self, x: tf.Tensor) -> tf.Tensor:
        """Where `x` lies more than half a step outside the grid; nowhere until there is one."""
        scale, zero_point = self.scale_and_zero_point()
        shape, element = self.format.broadcast_shape(len(x.shape)), self.format.element
        scale, zero_point = tf.reshape(scale, shape), tf.reshape(zero_point, shape)
        middle = ((element.quant_max + element.quant_min) / 2 - zero_point) * scale
        reach = (element.quant_max - element.quant_min + 1) / 2 * scale
        return tf.abs(tf.cast(x, tf.float32) - middle) > tf.where(scale > 0, reach, math.inf)

    def grid_in_use(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The scale and zero point of a per-tensor quantizer. The scale is 0 while disabled."""
        # One graph node, where `ops.grid` takes a dozen.
        result = self._quantize(tf.constant([0.0]), self.learned_bounds())
        return result.scale, result.zero_point

    def _quantize(self, x: tf.Tensor, bounds: tf.Tensor, **options: Any) -> ops.Quantization:
        gradient = "learned" if self.learn_range else "mask"
        return ops.quantize(
            x,
            bounds,
            self.format.element,
            axis=self.axis,
            shared=self._group_bounds() if len(self.sharing.group) > 1 else None,
            gradient=gradient if self.sharing.observes else "identity",
            **{"enabled": self.enabled, **options},
        )

    def _united_bounds(self) -> tf.Tensor:
        return ops.widest(tf.stack([q.learned_bounds() for q in self.sharing.group]))

    def _headroom(self) -> float:
        return max(member.sharing.headroom for member in self.sharing.group)

    def _group_bounds(self) -> tf.Tensor:
        known = {} if (steady := _shared_bounds.get()) is None else steady
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        if (key := (graph, self.sharing.group[0])) not in known:
            bounds = self._united_bounds()
            if headroom := self._headroom():
                bounds -= tf.constant([headroom, 0.0]) * tf.sign(bounds[1] - bounds[0])
            known[key] = bounds
        return known[key]

    def scale_and_zero_point(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Both as floats."""
        if not self.built:
            raise AttributeError(f"Layer {self.name!r} has no range yet. Call it on data first.")
        return ops.grid(self._group_bounds(), self.format.element)

    @property
    def scale(self) -> tf.Tensor:
        """The distance between grid points; 0 until the layer has seen data."""
        return self.scale_and_zero_point()[0]

    @property
    def zero_point(self) -> tf.Tensor:
        """The integer that stands for 0."""
        return tf.cast(self.scale_and_zero_point()[1], tf.int32)

    @property
    def range(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The lowest and highest value that the layer can return."""
        (scale, zero_point), element = self.scale_and_zero_point(), self.format.element
        return (element.quant_min - zero_point) * scale, (element.quant_max - zero_point) * scale

    def save_own_variables(self, store: Any) -> None:
        """Adds the shared range, since a cut of the model may leave out those it is shared with."""
        super().save_own_variables(store)
        if len(self.sharing.group) > 1:
            store["group_size"] = np.int64(len(self.sharing.group))
            store["group_bounds"] = np.stack([self._united_bounds(), self._group_bounds()])

    def load_own_variables(self, store: Any) -> None:
        numbered, extras = split_store(store)
        super().load_own_variables(numbered)
        if extras.get("group_size", 0) > len(self.sharing.group) and self.sharing.observes:
            united, with_headroom = extras["group_bounds"]
            self.bounds.assign(united if self._headroom() else with_headroom)


def warn_of_idle_ranges(names: list[str]) -> None:
    listed = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" * (len(names) > 5))
    warnings.warn(
        f"The range of {listed} is frozen, and has seen no data, so training will not round "
        "there. Call `keras_qdq.calibrate(model, data)` first, or freeze after a few steps.",
        stacklevel=3,
    )
