"""A way to run a quantized model while watching or replacing its steps.

Calibration, the report and export each call the model, with `training=False`, inside `probing`.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

if TYPE_CHECKING:
    from keras_qdq.layers._fake_quant import FakeQuant
    from keras_qdq.layers._folding import FoldedLinear
    from keras_qdq.layers._quantized import Quantized
    from keras_qdq.layers._weight_quantizer import WeightQuantizer


class Probe:
    """The steps of inference. Each method's default is what the model does anyway."""

    rounds = True
    """False if `activation` passes tensors through, so that layers can't rely on their grids."""

    def activation(self, quantizer: "FakeQuant", x: tf.Tensor) -> tf.Tensor:
        """Quantizes an activation, after any bias and ReLU."""
        return quantizer.snap(x)

    def clamp(self, x: tf.Tensor, clamp: tuple[float, float]) -> tf.Tensor | None:
        """Applies a ReLU. None leaves that to the op that layers use."""
        return None

    def weight(self, quantizer: "WeightQuantizer", weight: tf.Tensor) -> tf.Tensor:
        """Quantizes a weight that is not the kernel of a linear layer."""
        return quantizer.apply(weight).y

    def linear(self, linear: "FoldedLinear", x: tf.Tensor, site: int) -> tf.Tensor:
        """Runs a dense or convolution layer up to its ReLU. The result has channels last."""
        return linear.infer(x, site)

    def operation(self, layer: "Quantized", site: int, *args: Any, **kwargs: Any) -> Any:
        """Runs any other wrapped layer, up to its output quantizer."""
        return layer.operate(site, *args, **kwargs)


class Unrounding(Probe):
    """Rounds the weights, and no activation."""

    rounds = False

    def activation(self, quantizer: "FakeQuant", x: tf.Tensor) -> tf.Tensor:
        return x


_current: contextvars.ContextVar[Probe | None] = contextvars.ContextVar("probe", default=None)
current_probe = _current.get


@contextlib.contextmanager
def probing(probe: Probe) -> Iterator[None]:
    token = _current.set(probe)
    try:
        yield
    finally:
        _current.reset(token)
