"""What each kind of layer and operation means to quantization. A new layer is a new row."""

import dataclasses
import enum
import math
import numbers
from collections.abc import Mapping
from typing import Any

import keras
from keras import layers

from keras_qdq._schemes import check_choice
from keras_qdq.layers import _linear, _primitives
from keras_qdq.layers._fake_quant import Clamp


class Range(enum.Enum):
    """Where the range of an output comes from."""

    OWN = "observed"
    OPERANDS = "shared with its inputs"
    UNIT = "fixed, 0 to 1"
    SIGNED_UNIT = "fixed, -1 to 1"
    WEIGHT = "that of its weight"
    UNTOUCHED = "left alone, since in inference it adds no values"


@dataclasses.dataclass(frozen=True)
class Row:
    range: Range = Range.OWN
    weights: Mapping[str, int | None] = dataclasses.field(default_factory=dict)
    """The attributes that hold weights to round, each with its output-channel axis."""
    linear: type[_linear.Linear] | None = None
    """The view that folds batch norm and rounds the bias."""
    function: str | None = None
    """The name of the function that it applies to each element, if that is all it does."""
    clamp: Clamp | None = None
    """Set if it is a ReLU that integer kernels can absorb."""
    absorbs_clamp: bool = False
    makes_values: bool = False
    """Under `Range.OPERANDS`: its results fall between the points of the grid."""
    breaks_ties: bool = False
    """Its results often lie exactly halfway, where devices do not round to even."""
    has_pole: bool = False
    """It is infinite at zero, so its input must not round to that."""


MOVES = Row(Range.OPERANDS)
INTERPOLATES = Row(Range.OPERANDS, makes_values=True)
UNTOUCHED = Row(Range.UNTOUCHED)
_AVERAGES = Row(Range.OPERANDS, makes_values=True, breaks_ties=True)
_ARITHMETIC = Row(absorbs_clamp=True)
_RELU = Row(Range.OPERANDS, function="relu", clamp=(0.0, math.inf))
_RELU6 = Row(Range.OPERANDS, function="relu6", clamp=(0.0, 6.0), makes_values=True)


def _linear_row(view: type[_linear.Linear]) -> Row:
    return Row(linear=view, absorbs_clamp=True)


def _rows(row: Row, names: str) -> dict[str, Row]:
    return dict.fromkeys(names.split(), row)


def _functions(names: str) -> dict[str, Row]:
    return {name: Row(function=name) for name in names.split()}


FUNCTIONS: dict[str, Row] = {
    "linear": UNTOUCHED,
    "relu": _RELU,
    "relu6": _RELU6,
    "softmax": Row(Range.UNIT),
    "sigmoid": Row(Range.UNIT, function="sigmoid"),
    "tanh": Row(Range.SIGNED_UNIT, function="tanh"),
    **_functions("""
        celu elu exponential gelu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu
        log_sigmoid mish selu silu soft_shrink softplus softsign sparse_plus sparse_sigmoid
        squareplus tanh_shrink threshold
        abs absolute clip cos erf exp log1p negative sin sqrt square"""),
    **{name: Row(function=name, has_pole=True) for name in ("log", "reciprocal", "rsqrt")},
}

LAYERS: dict[str, Row] = {
    "Dense": _linear_row(_linear.Dense),
    "EinsumDense": _linear_row(_linear.EinsumDense),
    **_rows(_linear_row(_linear.Conv), "Conv1D Conv2D Conv3D"),
    **_rows(_linear_row(_linear.DepthwiseConv), "DepthwiseConv1D DepthwiseConv2D"),
    **_rows(_linear_row(_linear.ConvTranspose), "Conv1DTranspose Conv2DTranspose Conv3DTranspose"),
    "BatchNormalization": _linear_row(_linear.BatchNorm),
    "Rescaling": _linear_row(_linear.Rescaling),
    "Normalization": _linear_row(_linear.Normalization),
    "Embedding": Row(Range.WEIGHT, weights={"embeddings": 0}),
    **_rows(Row(weights={"kernel": -1, "recurrent_kernel": -1}), "SimpleRNNCell LSTMCell GRUCell"),
    **_rows(Row(), "SimpleRNN LSTM GRU RNN Bidirectional TimeDistributed"),
    **_rows(Row(), "MultiHeadAttention GroupQueryAttention Dot"),
    **_rows(_ARITHMETIC, "Add Subtract Multiply"),
    **_rows(Row(), "GlobalAveragePooling1D GlobalAveragePooling2D GlobalAveragePooling3D"),
    **_rows(_AVERAGES, "AveragePooling1D AveragePooling2D AveragePooling3D"),
    **_rows(
        MOVES,
        """Concatenate Maximum Minimum Flatten Reshape Permute RepeatVector CenterCrop
        MaxPooling1D MaxPooling2D MaxPooling3D
        GlobalMaxPooling1D GlobalMaxPooling2D GlobalMaxPooling3D
        ZeroPadding1D ZeroPadding2D ZeroPadding3D Cropping1D Cropping2D Cropping3D
        UpSampling1D UpSampling2D UpSampling3D Resizing RandomCrop""",
    ),
    "Softmax": FUNCTIONS["softmax"],
    "ReLU": Row(function="threshold_relu"),
    "LeakyReLU": FUNCTIONS["leaky_relu"],
    "ELU": FUNCTIONS["elu"],
    **_rows(
        UNTOUCHED,
        """Identity Masking ActivityRegularization Dropout SpatialDropout1D SpatialDropout2D
        SpatialDropout3D AlphaDropout GaussianDropout GaussianNoise
        AugMix CutMix MixUp RandAugment RandomBrightness RandomColorDegeneration
        RandomColorJitter RandomContrast RandomElasticTransform RandomErasing RandomFlip
        RandomGaussianBlur RandomGrayscale RandomHue RandomInvert RandomPerspective
        RandomPosterization RandomRotation RandomSaturation RandomSharpness RandomShear
        RandomTranslation RandomZoom""",
    ),
}

OPERATIONS: dict[str, Row] = {
    **_rows(_ARITHMETIC, "Add Subtract Multiply"),
    **_rows(Row(), "Matmul Einsum Tensordot Mean Sum"),
    "AveragePool": _AVERAGES,
    **_rows(
        MOVES,
        """Reshape Ravel Transpose Moveaxis Swapaxes ExpandDims Squeeze GetItem Slice Split
        Unstack Concatenate Stack Hstack Vstack Pad Repeat Tile BroadcastTo Flip Roll Take
        TakeAlongAxis Where Max Amax Min Amin Maximum Minimum MaxPool Resize
        DepthToSpace SpaceToDepth""",
    ),
    **_rows(UNTOUCHED, "Cast ConvertToTensor Copy StopGradient"),
    "ReLU": LAYERS["ReLU"],
    **{"".join(map(str.capitalize, name.split("_"))): row for name, row in FUNCTIONS.items()},
}

_BY_CLASS: dict[type, Row] = {
    **{getattr(layers, name): row for name, row in LAYERS.items() if hasattr(layers, name)},
    _primitives.Weight: Row(Range.WEIGHT, weights={"value": -1}),
    _primitives.TiedWeight: Row(Range.WEIGHT),
    _primitives.ChannelScale: _linear_row(_linear.Scaling),
    _primitives.SumOfSquares: Row(),
    _primitives.InverseNorm: Row(function="inverse_norm", has_pole=True),
    _primitives.RepeatBatch: MOVES,
    _primitives.TrainingSwitch: UNTOUCHED,
    _primitives.Penalty: UNTOUCHED,
    _primitives.WithMask: UNTOUCHED,
    _primitives.MaskOf: UNTOUCHED,
    _primitives.ArgExtreme: UNTOUCHED,
}


def register_layer(
    layer_class: type, *, weights: Mapping[str, int | None] | None = None, output: str = "own"
) -> None:
    """Tells keras_qdq how to quantize a layer of your own as a whole.

    Layers written with `keras.ops` need none of this: they are traced. Register where you define
    the class, because loading a saved model needs the registration too.

    Args:
        layer_class: The class.
        weights: The attributes that hold the weights to round, each with its output-channel
            axis, or `None` for one scale in all.
        output: `"own"` if the output needs a range of its own, or `"input"` if the layer only
            moves or selects its input's values.

    Example:

    >>> class Projection(keras.layers.Layer):
    ...     def build(self, shape):
    ...         self.w = self.add_weight(shape=(shape[-1], 16))
    ...     def call(self, x):
    ...         return tf.matmul(x, self.w)
    >>> register_layer(Projection, weights={"w": -1})
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, keras.Layer)):
        raise TypeError(
            f"`layer_class` must be a subclass of keras.Layer. Received: {layer_class!r}"
        )
    if not isinstance(weights, Mapping | None):
        raise TypeError(
            "`weights` must map attribute names to axes, as in {'kernel': -1}. "
            f"Received: weights={weights!r}"
        )
    check_choice("output", output, ("own", "input"))
    _BY_CLASS[layer_class] = Row(
        Range.OWN if output == "own" else Range.OPERANDS, weights=dict(weights or {})
    )


def known_class(operation: keras.Operation, known: Mapping[type, Any]) -> type | None:
    """The nearest class in `known` that `operation` is, unless it overrides what that computes."""
    for cls in type(operation).__mro__:
        if cls in known:
            return cls
        if not cls.__module__.startswith("keras.src.layers") and _overrides_a_step(cls):
            break
    return None


def _overrides_a_step(cls: type) -> bool:
    """Whether `cls` replaces `call`, or a private method such as `_compute_attention`."""
    private = [name for name in vars(cls) if name.startswith("_") and not name.startswith("__")]
    inherited = [getattr(base, name, None) for base in cls.__bases__ for name in private]
    return bool({"call", "convolution_op"} & vars(cls).keys()) or any(map(callable, inherited))


def operation_name(operation: keras.Operation) -> str | None:
    """The class name of one of Keras's own operations, such as `x + y`; None for a layer."""
    is_builtin = type(operation).__module__.startswith("keras.")
    return type(operation).__name__ if is_builtin and not is_layer(operation) else None


def is_layer(operation: keras.Operation) -> bool:
    return isinstance(operation, keras.Layer)


def is_custom(operation: keras.Operation) -> bool:
    """Whether it is a layer that may run any code: one that is unknown, or only registered."""
    cls = known_class(operation, _BY_CLASS)
    is_registered = cls is not None and not cls.__module__.startswith(("keras.", "keras_qdq."))
    return is_layer(operation) and (is_registered or row_of(operation) is None)


def function_row(function: Any) -> Row | None:
    """The row of an activation function. Only Keras's own are known."""
    is_builtin = getattr(function, "__module__", "").startswith("keras.")
    return FUNCTIONS.get(getattr(function, "__name__", "")) if is_builtin else None


def row_of(operation: keras.Operation) -> Row | None:
    """What `operation` means, or None if the table does not know it."""
    if known_class(operation, {layers.Activation: None}):
        return function_row(operation.activation)
    if cls := known_class(operation, _BY_CLASS):
        row: Row | None = _BY_CLASS[cls]
    else:
        row = OPERATIONS.get(operation_name(operation) or "")
    if row is LAYERS["ReLU"] and not (operation.negative_slope or operation.threshold):
        return {None: _RELU, 6: _RELU6}.get(operation.max_value, row)
    if row is MOVES and getattr(operation, "interpolation", "nearest") != "nearest":
        return INTERPOLATES
    if row is not None and row.linear and operation.built and not row.linear(operation).fits():
        return None
    return row


def is_float(value: Any) -> bool:
    return hasattr(value, "dtype") and keras.backend.is_float_dtype(value.dtype)


def operands(row: Row, layer: keras.Operation, args: Any, kwargs: Mapping[str, Any]) -> list[Any]:
    """The symbolic arguments of a call that carry numbers to quantize: no masks, no indices."""
    if row.range is Range.WEIGHT:
        return []
    if row.linear or row.range is Range.UNTOUCHED or isinstance(layer, _primitives.RepeatBatch):
        return [args[0]] if isinstance(args[0], keras.KerasTensor) else []
    values = keras.tree.flatten([args, [v for k, v in kwargs.items() if not k.endswith("mask")]])
    return [v for v in values if isinstance(v, keras.KerasTensor) and is_float(v)]


def fill_values(layer: keras.Operation, args: Any, kwargs: Mapping[str, Any]) -> list[float]:
    """The nonzero numbers that a selecting or padding operation writes among its input's."""
    if operation_name(layer) not in ("Where", "Pad", "Maximum", "Minimum"):
        return []
    values = [*args, *kwargs.values()]
    return [float(v) for v in values if isinstance(v, numbers.Real) and v != 0]
