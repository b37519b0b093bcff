"""The public layer that rounds a tensor."""

import dataclasses
import numbers
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq import _schemes
from keras_qdq._catalog.rows import Range
from keras_qdq._formats import Format, IntType
from keras_qdq._saving import serializable
from keras_qdq._schemes import OBSERVERS, QuantSpec, Role, check_choice, check_num_bits, role_of
from keras_qdq.layers import _links
from keras_qdq.layers._activation_quantizer import ActivationQuantizer, Pending
from keras_qdq.layers._enclosing import note_enclosing_models
from keras_qdq.layers._hook import current_hook
from keras_qdq.layers._plan import Plan
from keras_qdq.layers._precision import limit_before


@serializable
class FakeQuant(ActivationQuantizer):
    """Rounds its input to an integer grid, and finds that grid's range in training.

    `y = (clip(round(x / scale) + zero_point, quant_min, quant_max) - zero_point) * scale`

    The range always holds zero, and starts from the first training batch. Until then, the layer
    passes its input through. Each later batch is rounded to the range from before that batch, and
    then moves the range. The gradient passes straight through inside the range.

    Until the range is frozen, it follows the extremes of the training batches, by its `observer`:

    - `"peak"` keeps the widest range seen. It starts anew if the model has changed so that typical
      batches are under half as wide as before. To tell, it compares periods of 16, 32, 64 and more
      batches, by the geometric mean of their widths. Use it where rare, large values matter, as for
      a rare class.
    - `"minmax"` keeps the widest range ever seen, so that nothing is forgotten.
    - `"ema"` is the moving average `range * momentum + batch * (1 - momentum)`, which averages rare
      values away. Use it where outliers may be clipped, and a finer grid matters more.

    The widest range has a coarser grid. That shows most when a network trains from scratch on
    inputs that are not scaled, since its logits then have long tails. Scale the inputs, or use
    `"ema"`. If `calibrate` has clipped a range to a share of the extremes, each observer goes on
    clipping to that share.

    A learned range observes only until rounding is on, and does so by `"ema"`. After that the
    optimizer trains it. Inside the range, `dy/dscale = round(x / scale) - x / scale` and
    `dy/dzero_point = 0`. Outside, `dy/dscale = limit - zero_point` and `dy/dzero_point = -scale`,
    where `limit` is `quant_min` or `quant_max`. See Esser et al., 2020, "Learned Step Size
    Quantization" (LSQ), and Bhalgat et al., 2020, "LSQ+: Improving Low-Bit Quantization Through
    Learnable Offsets and Better Initialization".

    `freeze()` stops the range from moving, and `unfreeze()` lets it move again. Apart from those
    two and the attributes below, all that this class adds to a Keras layer is internal.

    Args:
        num_bits: The width of the integers, from 2 to 16.
        symmetric: Whether the zero point is fixed at 0.
        signed: Whether the integers start at `-2**(num_bits - 1)`, and not at 0.
        narrow_range: Whether to leave out the lowest signed integer, as in -127 to 127.
        axis: The axis with one range per entry, or `None` for one range for the whole tensor.
        round_mode: How ties are rounded: `"HALF_TO_EVEN"` or `"HALF_UP"`.
        observer: `"peak"`, `"minmax"` or `"ema"`. The default is `"peak"`, or `"ema"` if you give a
            `momentum`.
        momentum: The share of the old range that the moving average keeps; 0.95 by default.
        learn_range: Whether the optimizer trains the range after the first batch.
        initial_range: `(min, max)` to start from, as numbers or one pair of lists along `axis`.
        power_of_two: Whether each scale is rounded up to a power of two.
        **kwargs: The arguments of any Keras layer, such as `name`.

    Attributes:
        range: The lowest and highest output, as two tensors.
        scale: The distance between grid points, as a tensor. It is 0 until the layer has seen data.
            With an `axis`, it has one entry per channel.
        zero_point: The integer that stands for 0, as a tensor with the shape of `scale`.
        frozen: Whether the range stands still, through `freeze()` or `trainable=False`.

    Raises:
        ValueError: If an argument is invalid, or if `axis` names no dimension of known size.

    Examples:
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
        observer: str | None = None,
        momentum: float | None = None,
        learn_range: bool = False,
        initial_range: tuple[Any, Any] | None = None,
        power_of_two: bool = False,
        **kwargs: Any,
    ) -> None:
        # Only `quantize_model` and `from_config` pass these.
        is_fixed, is_optional = kwargs.pop("is_fixed", False), kwargs.pop("is_optional", False)
        if observer is None:
            observer = "peak" if momentum is None else "ema"
        momentum = 0.95 if momentum is None else momentum
        check_num_bits(num_bits)
        flags: dict[str, Any] = {"symmetric": symmetric, "signed": signed}
        flags |= {"narrow_range": narrow_range, "power_of_two": power_of_two}
        _schemes.check_flags(**flags, learn_range=learn_range)
        check_choice("round_mode", round_mode, ("HALF_TO_EVEN", "HALF_UP"))
        check_choice("observer", observer, OBSERVERS)
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral | None):
            raise ValueError(f"`axis` must be an integer or None. Received: axis={axis!r}")
        if not (isinstance(momentum, numbers.Real) and 0 <= momentum < 1):
            raise ValueError(
                f"`momentum` must be at least 0 and under 1. Received: momentum={momentum!r}"
            )
        element = IntType.of_width(num_bits, round_mode=round_mode, **flags)
        fmt = Format(element, None if axis is None else int(axis))
        super().__init__(fmt, learn_range, observer, momentum, **kwargs)
        self.symmetric: bool = symmetric
        self.signed: bool = signed
        self.narrow_range: bool = narrow_range
        self.round_mode: str = round_mode
        self._initial: np.ndarray | None = (
            None if initial_range is None else _checked_range(initial_range, axis)
        )
        self.power_of_two: bool = power_of_two
        self.sharing.observes, self.arrival.is_optional = not is_fixed, is_optional
        self._is_fixed: bool = is_fixed
        self.supports_masking = True
        if axis is None:
            self.build(None)

    @classmethod
    def from_spec(cls, spec: QuantSpec, **kwargs: Any) -> "FakeQuant":
        same = "symmetric", "narrow_range", "observer", "learn_range", "power_of_two"
        options = {name: getattr(spec, name) for name in same}
        axis = -1 if spec.per_channel else None
        return cls(spec.num_bits, axis=axis, role=role_of(spec), **options, **kwargs)

    def build(self, input_shape: tuple[int | None, ...] | None) -> None:
        if self.built:
            return
        shape = input_shape or ()
        has_axis = self.axis is None or -len(shape) <= self.axis < len(shape)
        if not has_axis or None in (channels := self.format.scale_shape(shape)):
            raise ValueError(
                f"Layer {self.name!r} needs `axis` to name a dimension of known size. "
                f"Received: axis={self.axis}, input_shape={shape}"
            )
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

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, keras.KerasTensor) and self.arrival.source is None:
            self.arrival.source = _links.source_of(inputs) or _links.whole_numbers_behind(inputs)
        if isinstance(inputs, keras.KerasTensor) and self.target_name and "16" in inputs.dtype:
            limit_before(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        note_enclosing_models()
        if not inputs.dtype.is_floating:
            inputs = tf.cast(inputs, self.compute_dtype)
        hook = current_hook()
        if self.is_bypassed and not (training or hook.finds_ranges):
            return inputs
        return hook.activation(self, Pending(inputs), bool(training))

    def compute_output_spec(self, inputs: keras.KerasTensor, **_: Any) -> keras.KerasTensor:
        is_float = keras.backend.is_float_dtype(inputs.dtype)
        return keras.KerasTensor(inputs.shape, inputs.dtype if is_float else self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_bits": self.asked_format.element.num_bits,
            "symmetric": self.symmetric,
            "signed": self.signed,
            "narrow_range": self.narrow_range,
            "axis": self.axis,
            "round_mode": self.round_mode,
            "observer": self.observer,
            "momentum": self.momentum,
            "learn_range": self.learn_range,
            "initial_range": None if self._initial is None else self._initial.tolist(),
            "power_of_two": self.power_of_two,
            "target_name": self.target_name,
            "is_fixed": self._is_fixed,
            "is_optional": self.arrival.is_optional,
            "role": self.role and dataclasses.asdict(self.role),
        }

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any], version: int) -> dict[str, Any]:
        return config | {"role": Role(**role) if (role := config.get("role")) else None}


def output_quantizer(plan: Plan, shape: tuple[int | None, ...], **kwargs: Any) -> FakeQuant:
    """Builds the quantizer that a wrapper's plan asks for, for an output of `shape`."""
    assert plan.output is not None
    if plan.output_range:
        kwargs |= {"unit_range": plan.row.range, "is_fixed": True}
    quantizer = FakeQuant.from_spec(plan.output, **kwargs)
    quantizer.build(shape)
    # Probabilities are assumed to feed the loss, until a later layer is linked to them.
    quantizer.feeds_loss = plan.row.range is Range.UNIT
    return quantizer


def _checked_range(initial_range: Any, axis: int | None) -> np.ndarray:
    try:
        low, high = initial_range
        pair = np.array(np.broadcast_arrays(low, high), np.float32)
    except (TypeError, ValueError):
        pair = np.full(2, np.nan)
    has_shape = pair.ndim <= (1 if axis is None else 2)
    if not (has_shape and np.isfinite(pair).all() and (pair[0] < pair[1]).all()):
        raise ValueError(
            "`initial_range` must be a finite (min, max) with min < max: two numbers, or with "
            f"`axis` two lists. Received: initial_range={initial_range!r}"
        )
    return pair
