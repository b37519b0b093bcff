"""The range of an activation: observing it, sharing it, and rounding to it."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.rows import Range
from keras_qdq._formats import Format, IntType
from keras_qdq._internals import keras_api, tf_api
from keras_qdq._saving import split_store
from keras_qdq._schemes import Role, can_read
from keras_qdq._targets import DEFAULT, target_in_force
from keras_qdq.layers._observers import History, take_in
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._range_batch import current_batch, unless_idle
from keras_qdq.layers._settled import Exact, is_settled, once_if_settled
from keras_qdq.ops import _layer_ops as ops
from keras_qdq.ops._types import NO_CLAMP, Clamp

step_ranges = contextvars.ContextVar[dict[Any, tf.Tensor] | None]("step_ranges", default=None)
"""Collects each quantizer's extremes inside a loop over time, where bounds must not move."""
_shared_bounds = contextvars.ContextVar[dict[Any, tf.Tensor] | None]("shared_bounds", default=None)


@contextlib.contextmanager
def steady_ranges() -> Iterator[None]:
    """Caches the bounds of each group that shares a range, until `move_range` is called.

    Otherwise each member of a group would compute the union again.
    """
    token = _shared_bounds.set({} if (known := _shared_bounds.get()) is None else known)
    try:
        yield
    finally:
        _shared_bounds.reset(token)


class Pending(NamedTuple):
    """A tensor whose epilogue, `clip(x * gain + offset, *clamp)`, is left to its quantizer."""

    x: tf.Tensor
    affine: ops.Affine | None = None
    clamp: Clamp = NO_CLAMP
    exact: Exact | None = None
    """The rounded result as the device computes it, if that is known."""

    def value(self) -> tf.Tensor:
        """Returns the tensor after the epilogue, with no rounding."""
        if self.affine is None and self.clamp == NO_CLAMP:
            return self.x
        x, affine, clamp, _ = self
        any_grid = tf.zeros(2), IntType.of_width(8)
        return ops.quantize(x, *any_grid, enabled=0.0, affine=affine, clamp=clamp).y


@dataclasses.dataclass(eq=False)
class Sharing:
    """How a quantizer's grid depends on more than its own data. The wrappers' links set this."""

    group: list["ActivationQuantizer"]
    """The quantizers, including this one, whose ranges are united into one grid."""
    observes: bool = True
    """False if the range is fixed by the operation, or comes from the rest of the group."""
    headroom: float = 0.0
    """How far the grid reaches below the lowest value."""

    @property
    def follows_data(self) -> bool:
        """Whether any quantizer of the group observes its range, so that the grid is not fixed."""
        return any(member.sharing.observes for member in self.group)


@dataclasses.dataclass(eq=False)
class Arrival:
    """What a quantizer knows about its place in a model's graph. Keras does not track this."""

    source: Any = None
    """The source of the quantizer's input, if the input lies on a grid already. See `_links`."""
    reader: str | None = None
    """The path of the layer for which `quantize_model` added the quantizer. It is not saved."""
    was_not_stored: bool = False
    """Whether the model's weights came from a file that had no range for this quantizer."""
    is_optional: bool = False
    """Whether the quantizer is needed only on targets where its input has another bit width."""


class ActivationQuantizer(tf_api.SeesRestore, Quantizer):
    """Rounds an activation. In training, each batch is rounded first and then moves the bounds."""

    def __init__(
        self,
        fmt: Format,
        learn_range: bool,
        observer: str,
        momentum: float,
        unit_range: Range | None = None,
        **kwargs: Any,
    ) -> None:
        """`unit_range` is the output range that the runtime fixes, as it does for a sigmoid."""
        super().__init__(fmt, learn_range, **kwargs)
        self.observer: str = observer
        self.momentum: float = float(momentum)
        self.unit_range = unit_range
        self.sharing: Sharing = Sharing([self])
        # Training does not round final probabilities: a loss takes their logarithm.
        self.feeds_loss: bool = False
        self.arrival = Arrival()

    def add_bounds(self, shape: tuple[int, ...], initial: Any = 0.0) -> None:
        super().add_bounds(shape, initial)
        blank = History().stacked(shape)
        self.history = self.add_state("history", blank, blank.shape)

    @property
    def observes(self) -> bool:
        """Whether the bounds follow the data. They do if any target needs an observed range."""
        return self.sharing.observes or self._is_attention_softmax()

    @property
    def has_unit_range(self) -> bool:
        """Whether the target's runtime fixes this quantizer's grid."""
        target = target_in_force(self.target_name) or DEFAULT
        is_observed = self._is_attention_softmax() and target.observes_probabilities(self.role)
        return self.unit_range is not None and not is_observed

    def _is_attention_softmax(self) -> bool:
        return bool(self.unit_range and self.role and self.role.kind == "probabilities")

    @property
    def is_bypassed(self) -> bool:
        """Whether the quantizer passes its input through on its target. It still observes."""
        source = self.arrival.source
        return bool(self.arrival.is_optional and source and can_read(self.format, source.format))

    def apply(self, pending: Pending, training: bool) -> tf.Tensor:
        """Runs the epilogue, observes and rounds, in one pass."""
        if training and not self.trainable:
            self._warn_if_idle()
        (x, affine, clamp, _), noted = pending, step_ranges.get() if training else None
        passes = (training and self.feeds_loss) or self.is_bypassed
        enabled, observes = 0.0 if passes else self.enabled, self.trainable and self.observes
        if noted is not None and self.num_bits > 8 and not self.observes:
            return pending.value()  # A gate can't clip, and rounding it this finely is only slow.
        if noted is not None and affine is None and clamp == NO_CLAMP and self.axis is None:
            # Each input of a loop costs time in every pass, so the bounds also carry the switch.
            noted |= {self: ops.finite_bounds(x)} if observes else {}
            bounds = unless_idle(self.bounds_in_use(), tf.convert_to_tensor(enabled))
            return ops.quantize(x, bounds, self.format.element, gradient=self._gradient()).y

        context = tf.distribute.get_replica_context()
        has_replicas = context is not None and context.num_replicas_in_sync > 1
        is_plain = training and noted is None and self.axis is None and not has_replicas
        batch = current_batch() if is_plain else None
        if batch and tf_api.in_xla() and (grid := batch.grid_of(self)):
            observe, is_first = self._observe_flag(enabled) if observes else None, None
            if observe is not None and not self.has_range():  # Else XLA need not compile this.
                is_first = tf.equal(grid[0], 0.0) & (observe * enabled > 0)
            options = is_first, self.format.element, self._gradient(), affine, clamp
            y, seen = ops.round_and_observe(x, None if passes else grid, *options)
            if observes:
                batch.note(self, seen, observe)
            return y
        bounds = self._own_bounds()
        quantize = functools.partial(self._quantize, x, enabled=enabled, affine=affine, clamp=clamp)
        if not (training and observes):
            return quantize(bounds).y

        observe = self._observe_flag(enabled)
        if has_replicas and noted is None:
            seen = quantize(tf.zeros(bounds.shape), enabled=0.0, observe=observe).bounds
            merged = self._take_in_together(context, seen, observe)
            is_merged = (observe > 0) & (not self.has_unit_range)
            return quantize(tf.where(is_merged, merged, bounds)).y
        y, seen, *_ = quantize(bounds, observe=observe, momentum=0.0)
        if noted is not None:
            noted[self] = seen
        elif batch and not tf_api.in_xla():
            batch.note(self, seen, observe)
        else:
            self._take_in(seen * observe)
        return y

    def _observe_flag(self, enabled: Any) -> tf.Tensor:
        observe = tf.convert_to_tensor(self.live)
        # A learned range observes until it has a first value, and while rounding is off, since it
        # gets no gradient then.
        if self.learn_range:
            is_blank = tf.reduce_any(ops.is_blank(self._own_bounds()))
            observe *= tf.where(is_blank, 1.0, 1 - enabled)
        return observe

    def observer_settings(self) -> tuple[str, float]:
        # A learned range finds its own clipping, and does best if it starts from typical batches.
        return "ema" if self.learn_range else self.observer, self.momentum

    def _take_in(self, seen: tf.Tensor) -> tf.Tensor:
        """Moves the bounds by the extremes of a batch, and returns them."""
        seen, bounds, history = map(tf.stop_gradient, (seen, self.bounds, self.history))
        bounds, history = take_in(seen, bounds, history, *self.observer_settings())
        self.move_range(bounds, history)
        return bounds

    def move_range(self, bounds: Any, history: Any) -> None:
        (_shared_bounds.get() or {}).clear()
        self.bounds.assign(bounds)
        self.history.assign(history)

    def _take_in_together(self, context: Any, seen: tf.Tensor, observe: tf.Tensor) -> tf.Tensor:
        """Moves the bounds by the extremes of all replicas, and returns the bounds for this batch.

        Nothing is sent while `observe` is 0. A replica with no data sees (0, 0), which is neutral.
        """
        # Strategies reduce by sum only, so each replica writes into a separate row.
        row = tf.one_hot(context.replica_id_in_sync_group, context.num_replicas_in_sync)
        rows = tf.tensordot(row, seen, axes=0)

        def merge(strategy: Any, rows: tf.Tensor, observe: tf.Tensor) -> tf.Tensor:
            def gather() -> tf.Tensor:
                return ops.widest(strategy.reduce("SUM", rows, axis=None))

            observe = strategy.experimental_local_results(observe)[0]
            old = tf.identity(tf.convert_to_tensor(self.bounds))
            new = self._take_in(tf.cond(observe > 0, gather, lambda: tf.zeros(self.bounds.shape)))
            return tf.where(ops.is_blank(old), new, old)

        return context.merge_call(merge, args=(rows, observe))

    def set_range(self, bounds: Any, kept_share: Any = 1.0) -> None:
        self.move_range(bounds, History(kept_share).stacked(self.bounds.shape))

    def share_with(self, other: "ActivationQuantizer") -> None:
        """Merges the groups of the two quantizers, so that all members have one grid."""
        group, joining = self.sharing.group, other.sharing.group
        if group is not joining:
            group.extend(joining)
            for member in joining:
                member.sharing.group = group

    def has_range(self) -> bool:
        """Whether there is a range to round to. Without one, the input passes through."""
        with tf.init_scope():
            group = self.sharing.group
            return self.built and any(m.has_unit_range or np.any(m.bounds.numpy()) for m in group)

    def freeze(self) -> None:
        super().freeze()
        self._warn_if_idle()

    def _warn_if_idle(self) -> None:
        if not (keras_api.in_stateless_scope() or self.has_range()):
            warn_of_idle_ranges([self.path or self.name])

    def check_can_learn_range(self) -> None:
        """Raises an error if the range is empty, for an inference call under a gradient tape.

        Such a call never observes data, so the model would train in float.
        """
        is_in_model = isinstance(keras_api.outermost_layer(), keras.Model)
        if keras_api.in_stateless_scope() or not is_in_model or self.has_range():
            return
        with tf.init_scope():
            if np.asarray(self.enabled):
                raise ValueError(
                    f"Quantizer {self.path or self.name!r} has no range, and finds one only in a "
                    "call with `training=True`, so this would train in float. Pass `training=True` "
                    "to the model, and give a subclassed model's `call` that argument. Or call "
                    "`keras_qdq.calibrate(model, data)` first."
                )

    def snap(self, x: tf.Tensor) -> tf.Tensor:
        """Rounds `x` to the current grid, without observing it."""
        return x if self.is_bypassed else self._quantize(x, self._own_bounds()).y

    def clips(self, x: tf.Tensor) -> tf.Tensor:
        """Returns a mask of the values more than half a quantization step outside the grid.

        The mask is all False until there is a grid. A fixed range, such as that of a softmax, ends
        one step short of 1 by design, so there the margin is a whole step.
        """
        element = self.format.element
        if self.axis is None:
            scale, zero_point = self._read_grid(enabled=1.0)
        else:
            shape = self.format.broadcast_shape(len(x.shape))
            scale, zero_point = (tf.reshape(own, shape) for own in self.scale_and_zero_point())
        middle = ((element.quant_max + element.quant_min) / 2 - zero_point) * scale
        margin = 0.5 if self.sharing.follows_data else 1.0
        reach = ((element.quant_max - element.quant_min) / 2 + margin) * scale
        return tf.abs(tf.cast(x, tf.float32) - middle) > tf.where(scale > 0, reach, math.inf)

    def grid_in_use(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a per-tensor quantizer's scale and zero point. The scale is 0 while disabled."""
        if (batch := current_batch()) and self in batch.grids:
            return tf.nest.map_structure(tf.stop_gradient, batch.grids[self])
        return once_if_settled(self, self._read_grid)

    def _read_grid(self, enabled: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        # Rounding any tensor yields the grid in one graph node, and `ops.grid` takes a dozen.
        bounds = self._own_bounds()
        on, off = once_if_settled("flags", lambda: (tf.constant(1.0), tf.constant(0.0)))
        if enabled is None:
            enabled = on if is_settled() else self.enabled
        return self._quantize(bounds, bounds, enabled=enabled, observe=off)[2:]

    def _quantize(self, x: tf.Tensor, bounds: tf.Tensor, **options: Any) -> ops.Quantization:
        return ops.quantize(
            x,
            bounds,
            self.format.element,
            axis=self.axis,
            shared=self._group_bounds() if self._is_widened() else None,
            gradient=self._gradient(),
            **{"enabled": self.enabled, **options},
        )

    def bounds_in_use(self) -> tf.Tensor:
        """Returns the bounds that the grid covers, including any sharing and margin."""
        return self._group_bounds() if self._is_widened() else self._own_bounds()

    def _is_widened(self) -> bool:
        return len(self.sharing.group) > 1 or self.state_role() is not None

    def _gradient(self) -> str:
        if not self.sharing.observes:
            return "identity"
        return "learned" if self.learn_range else "mask"

    def _own_bounds(self) -> tf.Tensor:
        if not self.has_unit_range:
            return self.learned_bounds()
        has_negatives = self.unit_range is Range.SIGNED_UNIT
        return tf.constant(DEFAULT.fixed_range(self.format.element, has_negatives=has_negatives))

    def _united_bounds(self) -> tf.Tensor:
        return ops.widest(tf.stack([q._own_bounds() for q in self.sharing.group]))  # noqa: SLF001

    def state_role(self) -> Role | None:
        """Returns the role of an accumulating state, if that widens the grid beyond the bounds."""
        roles = [q.role for q in self.sharing.group if q.role and q.role.kind == "state"]
        has_room = roles and self.num_bits > 8 and not self.has_unit_range
        return max(roles, key=lambda role: (role.reach, role.room)) if has_room else None

    def _headroom(self) -> float:
        return max(member.sharing.headroom for member in self.sharing.group)

    def _group_bounds(self) -> tf.Tensor:
        known = {} if (steady := _shared_bounds.get()) is None else steady
        if (key := (tf_api.current_graph(), self.sharing.group[0])) not in known:
            bounds = self._united_bounds()
            if headroom := self._headroom():
                bounds -= tf.constant([headroom, 0.0]) * tf.sign(bounds[1] - bounds[0])
            known[key] = _with_room(bounds, role) if (role := self.state_role()) else bounds
        return known[key]

    def scale_and_zero_point(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the scale and the zero point, both as float tensors."""
        if not self.built:
            raise AttributeError(f"Layer {self.name!r} has no range yet. Call it on data first.")
        return ops.grid(self._group_bounds(), self.format.element)

    @property
    def scale(self) -> tf.Tensor:
        """The distance between grid points, as a tensor. It is 0 until the layer has seen data.

        With an `axis`, it has one entry per channel.
        """
        return self.scale_and_zero_point()[0]

    @property
    def zero_point(self) -> tf.Tensor:
        """The integer that stands for 0, as a tensor. With an `axis`, each channel has one."""
        return tf.cast(self.scale_and_zero_point()[1], tf.int32)

    @property
    def range(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The lowest and highest value that the layer can return, as two tensors."""
        (scale, zero_point), element = self.scale_and_zero_point(), self.format.element
        return (element.quant_min - zero_point) * scale, (element.quant_max - zero_point) * scale

    def save_own_variables(self, store: Any) -> None:
        """Also saves the shared range, since a cut of the model may omit the rest of the group."""
        super().save_own_variables(store)
        if len(self.sharing.group) > 1:
            store["group_size"] = np.int64(len(self.sharing.group))
            store["group_bounds"] = np.stack([self._united_bounds(), self._group_bounds()])

    def before_restore(self, saved: tf_api.SavedGraph, node: int) -> None:
        if self.built and "history" not in saved.children(node):  # Format versions 1 and 2.
            self.set_range(self.bounds)
            saved.count_as_restored([self.history])

    def load_own_variables(self, store: Any) -> None:
        numbered, extras = split_store(store)
        if self.built and len(numbered) == len(self.weights) - 1:  # Format versions 1 and 2.
            numbered[str(len(numbered))] = History().stacked(self.bounds.shape)
        super().load_own_variables(numbered | extras)
        if extras.get("group_size", 0) > len(self.sharing.group) and self.sharing.observes:
            united, widened = extras["group_bounds"]
            self.bounds.assign(united if self._headroom() or self.state_role() else widened)


def _with_room(bounds: tf.Tensor, role: Role) -> tf.Tensor:
    size = tf.abs(bounds)
    roomy = tf.maximum(size * 2, tf.minimum(size * role.room, role.reach))
    return tf.where(ops.is_blank(bounds), bounds, tf.sign(bounds) * roomy)


def without_room(bounds: np.ndarray, role: Role) -> np.ndarray:
    """Returns the bounds to store, so that a state's widened grid covers just `bounds`."""
    return bounds / np.where(np.abs(bounds) > role.reach, 2, role.room)


def warn_of_idle_ranges(names: list[str]) -> None:
    listed = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" * (len(names) > 5))
    warnings.warn(
        f"The range of {listed} is frozen, and has seen no data, so training will not round "
        "there. Call `keras_qdq.calibrate(model, data)` first, or freeze after a few training "
        "steps.",
        stacklevel=3,
    )
