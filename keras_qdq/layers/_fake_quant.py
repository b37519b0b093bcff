"""The quantizer of an activation."""

import dataclasses
import functools
import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._internals import keras_api
from keras_qdq._schemes import QuantSpec, check_choice, check_flags, check_num_bits, int_format
from keras_qdq.layers import _replicas
from keras_qdq.layers._base import serializable, split_store
from keras_qdq.layers._probe import current_probe
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.ops import _layer_ops as ops

Clamp = tuple[float, float]
NO_CLAMP: Clamp = (-math.inf, math.inf)

# Who wants to see a quantizer's input in the training step that is being traced. Replicas trace
# on threads of their own, which a context variable would not reach.
taps: dict["FakeQuant", Callable[[tf.Tensor], None]] = {}


@dataclasses.dataclass(eq=False)
class Sharing:
    """How a quantizer's grid depends on more than its own data.

    The model's graph sets this, so it is rebuilt with the graph and never saved.
    """

    group: list["FakeQuant"]
    """The quantizers, this one among them, whose ranges are united into one grid."""
    observes: bool = True
    """False if the range is fixed by the operation, or comes from the rest of the group."""
    headroom: float = 0.0
    """How far the grid reaches below the lowest value."""


@serializable
class FakeQuant(Quantizer):
    """Rounds its input to an integer grid, and finds that grid's range in training.

    The range starts from the first training batch and always holds zero. After that, each batch
    is rounded to the range as it stood before the batch. Until the layer has seen data, it
    passes its input through. The gradient passes straight through inside the range.

    Args:
        num_bits: 2 to 16.
        symmetric: Whether the zero point is fixed at 0.
        signed: Whether the integers start at `-2**(num_bits - 1)`, and not at 0.
        narrow_range: Whether to leave out the lowest signed integer, as in -127 to 127.
        axis: The axis with one range per entry, or `None` for one range in all.
        round_mode: `"HALF_TO_EVEN"` or `"HALF_UP"`.
        observer: `"ema"` for a moving average of each batch's extremes, or `"minmax"` for the
            widest range seen.
        momentum: The share of the old range that the moving average keeps at each step.
        learn_range: Whether the optimizer trains the range after the first batch (LSQ+).
        initial_range: `(min, max)` to start from, as numbers or one pair of lists along `axis`.

    Example:

    >>> layer = FakeQuant(num_bits=2)
    >>> layer(np.float32([0.0, 0.9, 2.2, 3.0]), training=True).numpy().tolist()
    [0.0, 1.0, 2.0, 3.0]
    """

    def __init__(
        self,
        num_bits: int = 8,
        *,
        symmetric: bool = False,
        signed: bool = True,
        narrow_range: bool = False,
        axis: int | None = None,
        round_mode: str = "HALF_TO_EVEN",
        observer: str = "ema",
        momentum: float = 0.95,
        learn_range: bool = False,
        initial_range: tuple[Any, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        check_num_bits(num_bits)
        check_flags(
            symmetric=symmetric, signed=signed, narrow_range=narrow_range, learn_range=learn_range
        )
        check_choice("round_mode", round_mode, ("HALF_TO_EVEN", "HALF_UP"))
        check_choice("observer", observer, ("ema", "minmax"))
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral | None):
            raise ValueError(f"`axis` must be an integer or None. Received: axis={axis!r}")
        if not (isinstance(momentum, numbers.Real) and 0 <= momentum < 1):
            raise ValueError(
                f"`momentum` must be at least 0 and under 1. Received: momentum={momentum!r}"
            )
        fmt = int_format(
            num_bits,
            symmetric=symmetric,
            narrow_range=narrow_range,
            signed=signed,
            round_mode=round_mode,
        )
        super().__init__(fmt, None if axis is None else int(axis), learn_range, **kwargs)
        self.symmetric: bool = symmetric
        self.signed: bool = signed
        self.narrow_range: bool = narrow_range
        self.round_mode: str = round_mode
        self.observer: str = observer
        self.momentum: float = float(momentum)
        self._initial: np.ndarray | None = (
            None if initial_range is None else _checked_range(initial_range, axis)
        )
        self.supports_masking = True
        self.sharing: Sharing = Sharing([self])
        # Training does not round final probabilities: a loss takes their logarithm.
        self.feeds_loss: bool = False
        if axis is None:
            self.build(None)

    @classmethod
    def from_spec(cls, spec: QuantSpec, **kwargs: Any) -> "FakeQuant":
        return cls(
            spec.num_bits,
            symmetric=spec.symmetric,
            narrow_range=spec.narrow_range,
            axis=-1 if spec.per_channel else None,
            observer=spec.observer,
            learn_range=spec.learn_range,
            **kwargs,
        )

    def build(self, input_shape: tuple[int | None, ...] | None) -> None:
        if self.built:
            return
        channels = () if self.axis is None else (self._count_channels(input_shape or ()),)
        initial = np.zeros((2, *channels), np.float32)
        if self._initial is not None:
            if self._initial.shape[1:] not in ((), channels):
                raise ValueError(
                    f"`initial_range` of layer {self.name!r} has {self._initial.shape[1]} "
                    f"channels, and its input has {initial.shape[1]}. Give one value per channel."
                )
            initial[0] = np.minimum(self._initial[0], 0)
            initial[1] = np.maximum(self._initial[1], 0)
        self.add_bounds(initial.shape, initial)

    def _count_channels(self, shape: tuple[int | None, ...]) -> int:
        assert self.axis is not None
        count = shape[self.axis] if -len(shape) <= self.axis < len(shape) else None
        if count is None:
            raise ValueError(
                f"Layer {self.name!r} needs `axis` to name a dimension of known size. "
                f"Received: axis={self.axis}, input_shape={shape}"
            )
        return count

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not inputs.dtype.is_floating:
            inputs = tf.cast(inputs, self.compute_dtype)
        return self.apply(inputs, training)

    def apply(
        self,
        x: tf.Tensor,
        training: bool | None,
        clamp: Clamp = NO_CLAMP,
        affine: ops.Affine | None = None,
    ) -> tf.Tensor:
        """Quantizes `clip(affine(x), *clamp)`, in one pass."""
        if probe := current_probe():
            return probe.activation(self, epilogue(x, clamp, affine))
        if training and (tap := taps.get(self)):
            tap(epilogue(x, clamp, affine))
        if training and not self.trainable:
            self._warn_if_idle()
        bounds = self.learned_bounds()
        enabled = 0.0 if training and self.feeds_loss else self.enabled
        quantize = functools.partial(self._quantize, x, enabled=enabled, clamp=clamp, affine=affine)
        if not (training and self.trainable and self.sharing.observes):
            return quantize(bounds).y
        observe = tf.convert_to_tensor(self.live)
        if self.learn_range:  # It needs data to start from, and gets no gradient while disabled.
            is_blank = tf.reduce_any(ops.is_blank(bounds))
            observe *= tf.where(is_blank, 1.0, 1 - enabled)
        momentum = self.momentum if self.observer == "ema" else None
        if _replicas.are_several():
            seen = quantize(tf.zeros(bounds.shape), enabled=0.0, observe=observe)
            merged = _replicas.update_bounds(self.bounds, seen.bounds, observe, momentum)
            return quantize(tf.where(observe > 0, merged, bounds)).y
        result = quantize(bounds, observe=observe, momentum=momentum)
        self.bounds.assign(result.bounds)
        return result.y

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
        scale, zero_point = self.grid()
        if self.axis is not None:
            shape = [-1] + [1] * (len(x.shape) - 1 - self.axis % len(x.shape))
            scale, zero_point = tf.reshape(scale, shape), tf.reshape(zero_point, shape)
        middle = ((self.format.quant_max + self.format.quant_min) / 2 - zero_point) * scale
        reach = (self.format.quant_max - self.format.quant_min + 1) / 2 * scale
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
            self.format,
            axis=self.axis,
            shared=self._group_bounds() if len(self.sharing.group) > 1 else None,
            gradient=gradient if self.sharing.observes else "identity",
            **{"enabled": self.enabled, **options},
        )

    def _united_bounds(self) -> tf.Tensor:
        return _replicas.widest(tf.stack([q.learned_bounds() for q in self.sharing.group]))

    def _headroom(self) -> float:
        return max(member.sharing.headroom for member in self.sharing.group)

    def _group_bounds(self) -> tf.Tensor:
        bounds = self._united_bounds()
        if headroom := self._headroom():
            bounds -= tf.constant([headroom, 0.0]) * tf.sign(bounds[1] - bounds[0])
        return bounds

    def grid(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The scale and the zero point, both as floats."""
        if not self.built:
            raise AttributeError(f"Layer {self.name!r} has no range yet. Call it on data first.")
        return ops.grid(self._group_bounds(), self.format)

    @property
    def scale(self) -> tf.Tensor:
        """The distance between grid points; 0 until the layer has seen data."""
        return self.grid()[0]

    @property
    def zero_point(self) -> tf.Tensor:
        """The integer that stands for 0."""
        return tf.cast(self.grid()[1], tf.int32)

    @property
    def range(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The lowest and highest value that the layer can return."""
        scale, zero_point = self.grid()
        low, high = self.format.quant_min - zero_point, self.format.quant_max - zero_point
        return low * scale, high * scale

    def compute_output_spec(self, inputs: keras.KerasTensor, **_: Any) -> keras.KerasTensor:
        is_float = keras.backend.is_float_dtype(inputs.dtype)
        return keras.KerasTensor(inputs.shape, inputs.dtype if is_float else self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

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

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_bits": self.num_bits,
            "symmetric": self.symmetric,
            "signed": self.signed,
            "narrow_range": self.narrow_range,
            "axis": self.axis,
            "round_mode": self.round_mode,
            "observer": self.observer,
            "momentum": self.momentum,
            "learn_range": self.learn_range,
            "initial_range": None if self._initial is None else self._initial.tolist(),
        }


def warn_of_idle_ranges(names: list[str]) -> None:
    listed = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" * (len(names) > 5))
    warnings.warn(
        f"The range of {listed} is frozen, and has seen no data, so training will not round "
        "there. Call `keras_qdq.calibrate(model, data)` first, or freeze after a few steps.",
        stacklevel=3,
    )


def share_grid(first: FakeQuant, second: FakeQuant) -> None:
    """Gives two quantizers, and all that already share with either, one grid."""
    group, joining = first.sharing.group, second.sharing.group
    if group is not joining:
        group.extend(joining)
        for member in joining:
            member.sharing.group = group


def epilogue(x: tf.Tensor, clamp: Clamp, affine: ops.Affine | None = None) -> tf.Tensor:
    """`clip(affine(x), *clamp)` with no rounding."""
    if affine is None and clamp == NO_CLAMP:
        return x
    probe = current_probe()
    if probe and affine is None and (clamped := probe.clamp(x, clamp)) is not None:
        return clamped
    any_format = ops.IntType(0, 1, symmetric=True)
    return ops.quantize(x, tf.zeros(2), any_format, enabled=0.0, clamp=clamp, affine=affine).y


def _checked_range(initial_range: Any, axis: int | None) -> np.ndarray:
    try:
        low, high = initial_range
        pair = np.array(np.broadcast_arrays(low, high), np.float32)
    except (TypeError, ValueError):
        pair = np.full(2, np.nan)
    if pair.ndim > (1 if axis is None else 2) or not (
        np.isfinite(pair).all() and (pair[0] < pair[1]).all()
    ):
        raise ValueError(
            "`initial_range` must be a finite (min, max) with min < max: two numbers, or with "
            f"`axis` two lists. Received: initial_range={initial_range!r}"
        )
    return pair
