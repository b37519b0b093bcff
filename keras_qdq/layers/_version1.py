"""The planning rules of format version 1, whose files hold no plan. Nothing here may change.

These rules repeat the catalog and `_planning` as of that version, so that both are free to change.
"""

from dataclasses import replace
from typing import Any

import keras

from keras_qdq._catalog.registry import REGISTERED, SETTINGS, operation_name
from keras_qdq._catalog.rows import Range, Row
from keras_qdq._internals import keras_api
from keras_qdq._schemes import QuantSpec, Scheme
from keras_qdq.layers._plan import Arithmetic, Placement, Plan, WeightPlan, settings_of

_MOVES, _INERT = Row(Range.OPERANDS), Row(Range.UNTOUCHED)
_AVERAGES = Row(Range.OPERANDS, makes_values=True, has_ties=True)


def _table(*entries: tuple[Row, str]) -> dict[str, Row]:
    """Maps each name to its traits. A `#` in a name stands for 1, 2 and 3."""
    pairs = [(name, row) for row, names in entries for name in names.split()]
    return {name.replace("#", rank): row for name, row in pairs for rank in "123"}


_FUNCTIONS = {
    name: Row(function=name, has_pole=name in ("log", "reciprocal", "rsqrt"))
    for name in """abs absolute celu clip cos elu erf exp exponential gelu hard_shrink hard_sigmoid
    hard_silu hard_tanh leaky_relu log log1p log_sigmoid mish negative reciprocal rsqrt selu silu
    sin soft_shrink softplus softsign sparse_plus sparse_sigmoid square squareplus tanh_shrink
    threshold""".split()  # noqa: SIM905
} | {
    "linear": _INERT,
    "relu": Row(Range.OPERANDS, function="relu"),
    "relu6": Row(Range.OPERANDS, function="relu6", makes_values=True),
    "sigmoid": Row(Range.UNIT, function="sigmoid"),
    "softmax": Row(Range.UNIT),
    "sqrt": Row(function="sqrt", is_steep_at_zero=True),
    "tanh": Row(Range.SIGNED_UNIT, function="tanh"),
}
_LAYERS = _table(
    *((Row(linear=n), n) for n in ("Dense", "EinsumDense", "Normalization", "Rescaling")),
    (Row(linear="Conv"), "Conv#D"),
    (Row(linear="DepthwiseConv"), "DepthwiseConv#D"),
    (Row(linear="ConvTranspose"), "Conv#DTranspose"),
    (Row(linear="BatchNorm"), "BatchNormalization"),
    (Row(linear="Scaling"), "ChannelScale"),
    (Row(Range.WEIGHT, {"embeddings": 0}, reads_ids=True), "Embedding"),
    (Row(Range.WEIGHT, {"value": -1}, is_operand=True), "Weight"),
    (Row(Range.WEIGHT, {"variable": -1}, is_operand=True), "TiedWeight"),
    (Row(weights={"kernel": -1, "recurrent_kernel": -1}), "GRUCell LSTMCell SimpleRNNCell"),
    (Row(), "Bidirectional GRU LSTM RNN SimpleRNN TimeDistributed GlobalAveragePooling#D Dot"),
    (Row(), "Add Multiply Subtract MultiHeadAttention SumOfSquares"),
    (Row(), "GroupQueryAttention GroupedQueryAttention"),
    (Row(function="inverse_norm", has_pole=True), "InverseNorm"),
    (Row(function="threshold_relu"), "ReLU"),
    (_FUNCTIONS["elu"], "ELU"),
    (_FUNCTIONS["leaky_relu"], "LeakyReLU"),
    (_FUNCTIONS["softmax"], "Softmax"),
    (_AVERAGES, "AveragePooling#D"),
    (replace(_MOVES, reads_first_only=True), "RepeatBatch"),
    (_MOVES, "CenterCrop Concatenate Cropping#D Flatten GlobalMaxPooling#D MaxPooling#D Maximum"),
    (_MOVES, "Minimum Permute RandomCrop RepeatVector Reshape Resizing UpSampling#D ZeroPadding#D"),
    (
        _INERT,
        """ActivityRegularization AlphaDropout ArgExtreme AugMix CutMix Dropout
        GaussianDropout GaussianNoise Identity MaskOf Masking MixUp Penalty RandAugment
        RandomBrightness RandomColorDegeneration RandomColorJitter RandomContrast
        RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale
        RandomHue RandomInvert RandomPerspective RandomPosterization RandomRotation
        RandomSaturation RandomSharpness RandomShear RandomTranslation RandomZoom
        SpatialDropout#D TrainingSwitch WithMask""",
    ),
)
_OPERATIONS = _table(
    *((row, "".join(map(str.capitalize, name.split("_")))) for name, row in _FUNCTIONS.items()),
    (Row(), "Add Einsum Matmul Mean Multiply Subtract Sum Tensordot"),
    (_LAYERS["ReLU"], "ReLU"),
    (_AVERAGES, "AveragePool"),
    (replace(_MOVES, fills=True), "Maximum Minimum Pad Where"),
    (_MOVES, "Amax Amin BroadcastTo Concatenate DepthToSpace ExpandDims Flip GetItem Hstack Max"),
    (_MOVES, "MaxPool Min Moveaxis Ravel Repeat Reshape Resize Roll Slice SpaceToDepth Split"),
    (_MOVES, "Squeeze Stack Swapaxes Take TakeAlongAxis Tile Transpose Unstack Vstack"),
    (_INERT, "Cast ConvertToTensor Copy StopGradient"),
)


def row_of(layer: keras.Operation) -> Row | None:
    row = _OPERATIONS.get(operation_name(layer) or "")
    for cls in type(layer).__mro__ if isinstance(layer, keras.Layer) else ():
        is_builtin = cls.__module__.startswith(("keras.src.layers", "keras_qdq."))
        if cls in REGISTERED:
            return REGISTERED[cls]
        if cls is keras.layers.Activation:
            return _function_row(layer.activation)
        row = _LAYERS.get(cls.__name__) if is_builtin else None
        if row or (not is_builtin and {"call", "convolution_op"} & vars(cls).keys()):
            break
    if row is _LAYERS["ReLU"] and not (layer.negative_slope or layer.threshold):
        return {None: _FUNCTIONS["relu"], 6: _FUNCTIONS["relu6"]}.get(layer.max_value, row)
    if row is _MOVES and getattr(layer, "interpolation", "nearest") != "nearest":
        return replace(row, makes_values=True)
    return None if row and row.view and layer.built and not row.view(layer).fits() else row


def _function_row(function: Any) -> Row | None:
    is_builtin = getattr(function, "__module__", "").startswith("keras.")
    return _FUNCTIONS.get(getattr(function, "__name__", "")) if is_builtin else None


def make_plan(layer: keras.Operation, scheme: Scheme, placement: Placement) -> Plan:
    row = _INERT if placement.is_identity else row_of(layer) or Row()
    is_dynamic = scheme.activations is not None and scheme.activations.observer == "dynamic"
    spec, stored = scheme.weights, None if is_dynamic else scheme.activations
    output = stored if placement.rounds_output and row is not _INERT else None
    if row.range is Range.WEIGHT and stored:
        spec = replace(stored, learn_range=False) if row.is_operand else spec
        spec = spec and replace(spec, per_channel=False)
        is_as_wide = spec and (stored.num_bits > 8) * 8 < spec.num_bits <= stored.num_bits
        output = None if spec and is_as_wide and spec.symmetric >= stored.symmetric else output
    fixed = None
    if output and row.range in (Range.UNIT, Range.SIGNED_UNIT):
        output = replace(output, per_channel=False, learn_range=False)
        step, narrow = 2.0 ** (1 - output.num_bits), output.narrow_range
        is_signed = output.symmetric or row.range is Range.SIGNED_UNIT
        fixed = (narrow * step - 1, 1 - step) if is_signed else (0.0, 1 - (1 + narrow) * step / 2)

    product = row.view.product if row.view else None
    arithmetic = Arithmetic.INTEGER if stored else Arithmetic.FLOAT
    if product not in (None, "scaling") and spec is None:
        arithmetic = Arithmetic.FLOAT
    elif product in ("dense", "conv", "depthwise") and is_dynamic:
        arithmetic = Arithmetic.DYNAMIC
    weights = _weights(layer, product, spec) if spec else ()

    last, stage = row, None
    if product and hasattr(layer, "activation"):
        last = _function_row(layer.activation) or Row()
        if last is not _INERT and last.function not in ("relu", "relu6"):
            stage = make_plan(keras.layers.Activation(layer.activation), scheme, Placement())
    own_relu = last.function if last.function in ("relu", "relu6") else None
    relu = ("relu6" if placement.relu_max else "relu") if placement.relu else own_relu
    facts = scheme, settings_of(layer, SETTINGS), row, row_of(layer) is None
    return Plan(*facts, arithmetic, weights, output, fixed, relu, stage)


def _weights(layer: Any, product: str | None, spec: QuantSpec) -> tuple[WeightPlan, ...]:
    if product:
        return () if product == "scaling" else (WeightPlan(spec),)
    found: list[WeightPlan] = []
    for number, part in enumerate(keras_api.with_sublayers(layer)):
        row = row_of(part) or Row()
        axis = -2 if row.linear == "ConvTranspose" else -1
        found += [WeightPlan(spec, own, number, name) for name, own in row.weights.items()] or [
            WeightPlan(spec, axis, number, n)
            for n, weight in enumerate(keras_api.own_weights(part))
            if len(weight.shape) > 1 and weight.name not in ("bias", "gamma", "beta")
        ]
    return tuple({id(weight.find_in(layer).variable): weight for weight in found}.values())
