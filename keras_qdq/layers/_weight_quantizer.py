"""The quantizer of a weight."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._formats import Format, Grid, QuantizedTensor
from keras_qdq._internals import tf_api
from keras_qdq._saving import split_store
from keras_qdq._schemes import role_of, spec_format
from keras_qdq.layers._fitting import least_squares_bounds
from keras_qdq.layers._plan import WeightPlan
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.ops import _layer_ops as ops
from keras_qdq.ops._groups import quantize_groups

_FLOAT_ERROR = 1e-5
_OSCILLATION_ROWS = 5


class WeightQuantizer(tf_api.GrowsOnRestore, Quantizer):
    """Rounds a weight to a learned range, a held range, or else the weight's current extremes.

    The gradient passes straight through, except where a stored range clips the weight. A learned
    range gets the gradient of LSQ (Esser et al., 2020).
    """

    def __init__(
        self, plan: WeightPlan, shape: tuple[int, ...], *, is_operand: bool, **kwargs: Any
    ) -> None:
        """`is_operand` says that arithmetic reads the weight as it would an activation."""
        fmt = spec_format(plan.spec, plan.axis)
        super().__init__(fmt, plan.spec.learn_range, role=role_of(plan.spec), **kwargs)
        self._is_operand = is_operand
        self.oscillations: Any = None
        self.weight_shape = tuple(shape)
        self._bounds_shape = (2, *self.format.scale_shape(shape))
        if self.learn_range or plan.stores_range:
            self.add_bounds(self._bounds_shape)
        self.built = True

    @property
    def format(self) -> Format:
        return super().format if self._is_operand else self.asked_format

    @property
    def stores_range(self) -> bool:
        return hasattr(self, "bounds")

    def apply(self, weight: tf.Tensor, training: bool | None = False) -> ops.Quantization:
        """Returns the rounded weight and its grid."""
        if not self.stores_range:
            return self._quantize(weight, None)
        gradient = "learned" if self.learn_range else "mask"
        result = self._quantize(weight, self.learned_bounds(), gradient)
        if self.learn_range and training and self.trainable:
            # A channel's range starts from its first nonzero weights.
            starts = ops.is_blank(self.bounds) & (self.live > 0)
            self.bounds.assign(tf.where(starts, result.bounds, self.bounds))
        return result

    def deployed(self, weight: Any) -> QuantizedTensor:
        """Returns the integers behind `apply(weight).y`, with no float copy of a large table."""
        extremes = values = np.asarray(weight)
        if not self.format.group_size and values.ndim == 2 and self.axis is not None:
            other = 1 - self.axis % 2  # A channel's two extremes give the same grid as all of it.
            extremes = np.stack([values.min(other), values.max(other)], other)
        return Grid.of(self.format, *self.apply(tf.constant(extremes))[2:]).quantize(values)

    def hold(self, bounds: Any) -> None:
        """Fixes the range at `bounds`, however the weight changes.

        Channels with blank bounds still follow the weight. The first call adds a variable, which
        functions that are already traced do not read.
        """
        self.grow("bounds")
        self.bounds.assign(bounds)
        self.freeze()

    def release(self) -> None:
        """Undoes `hold`, unless the range is a learned one."""
        if self.stores_range and not self.learn_range:
            self.bounds.assign(tf.zeros(self._bounds_shape))

    def grow(self, name: str) -> None:
        if name == "bounds" and not self.stores_range:
            self.add_bounds(self._bounds_shape)
        if name == "oscillations" and self.oscillations is None:
            self.keep_oscillations(np.zeros((_OSCILLATION_ROWS, *self.weight_shape)))

    def keep_oscillations(self, values: Any) -> None:
        """Stores the state of `FreezeOscillations`, which is saved but is not a Keras weight."""
        if self.oscillations is not None:
            self.oscillations.assign(np.float32(values))
            return
        strategy = getattr(self.enabled.value, "distribute_strategy", tf.distribute.get_strategy())
        with strategy.scope():
            self.oscillations = tf.Variable(np.float32(values), trainable=False)

    def fit_range(self, weight: tf.Tensor) -> None:
        """Releases a held range, or restarts a learned range at the least squared error.

        A learned range stays if the weight already lies on its grid, as after `optimize_weights`,
        since no other range has less error.
        """
        self.forget_oscillations()
        if not self.learn_range:
            return self.release()
        if not (np.any(self.bounds) and self._is_on_grid(weight)):
            self.bounds.assign(least_squares_bounds(weight, self.format))

    def grid_for(self, weight: tf.Tensor, bounds: Any) -> Grid:
        """Returns the grid that `bounds` would give to `weight`."""
        return Grid.of(self.format, *self._quantize(weight, tf.constant(bounds), enabled=1.0)[2:])

    def _is_on_grid(self, weight: tf.Tensor) -> bool:
        rounded = self._quantize(weight, self.learned_bounds(), enabled=1.0).y
        return bool(tf.reduce_all(tf.abs(rounded - weight) <= tf.abs(rounded) * _FLOAT_ERROR))

    def _quantize(
        self,
        weight: tf.Tensor,
        bounds: tf.Tensor | None,
        gradient: str = "identity",
        enabled: float | None = None,
    ) -> ops.Quantization:
        """Rounds `weight` to `bounds`, or to its extremes where bounds are missing or blank."""
        switch = self.enabled if enabled is None else enabled
        if bounds is None and not self.format.group_size:
            return ops.quantize_to_own_range(weight, self.format.element, self.axis, switch)
        bounds = tf.constant(0.0, shape=self._bounds_shape) if bounds is None else bounds
        if self.format.group_size:
            return quantize_groups(weight, bounds, self.format, switch, gradient)
        options: dict[str, Any] = {"enabled": switch, "observe": 1.0, "gradient": gradient}
        return ops.quantize(weight, bounds, self.format.element, axis=self.axis, **options)

    def load_own_variables(self, store: Any) -> None:
        """Loads the state, also if only one of the file and this quantizer has a held range."""
        arrays, named = split_store(store)
        if not self.learn_range and len(arrays) == 3:  # The two flags, and bounds.
            self.grow("bounds")
        elif not self.learn_range and self.stores_range:
            arrays["2"] = np.zeros(self._bounds_shape, np.float32)
        super().load_own_variables(arrays | named)
        if "oscillations" in named:
            self.keep_oscillations(named["oscillations"])
        else:
            self.forget_oscillations()

    def forget_oscillations(self) -> None:
        if self.oscillations is not None:
            self.keep_oscillations(np.zeros(self.oscillations.shape))

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.oscillations is not None:
            store["oscillations"] = self.oscillations.numpy()
