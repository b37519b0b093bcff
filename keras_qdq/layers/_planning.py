"""Making a wrapper's plan from its layer's traits (`Row`), its scheme and its placement."""

import dataclasses
from collections.abc import Iterator

import keras

from keras_qdq import _schemes
from keras_qdq._catalog.registry import SETTINGS, function_row, row_of
from keras_qdq._catalog.rows import COMPUTES, INERT, Range, Row
from keras_qdq._internals import keras_api
from keras_qdq._schemes import QuantSpec, Scheme, spec_format, stored_activations, without_groups
from keras_qdq._targets import DEFAULT
from keras_qdq.layers._plan import Arithmetic, Placement, Plan, WeightPlan, settings_of

NO_KERNELS = ("bias", "gamma", "beta", "vector_u")
"""The names of weights that are not kernels. Rank alone can't tell, as some biases are matrices."""
_DYNAMIC_PRODUCTS = ("dense", "conv", "depthwise")  # A target may leave some of these out.


def make_plan(layer: keras.Operation, scheme: Scheme, placement: Placement) -> Plan:
    """Returns the plan for a wrapper of `layer`, which must be built."""
    known = row_of(layer)
    row = INERT if placement.is_identity else known or COMPUTES
    weights = _weights(layer, row, scheme)
    output = _output(row, scheme, weights) if placement.rounds_output else None
    if output and row.is_discrete:
        output = holding_whole_numbers(output)
    output_range = None
    if output and row.range in (Range.UNIT, Range.SIGNED_UNIT):
        output = dataclasses.replace(output, per_channel=False, learn_range=False)
        element, has_negatives = spec_format(output).element, row.range is Range.SIGNED_UNIT
        output_range = DEFAULT.fixed_range(element, has_negatives=has_negatives)

    last, activation = row, None
    if row.view and hasattr(layer, "activation"):
        last = function_row(layer.activation) or COMPUTES
        if not (last.is_inert or last.clamp):
            function = keras.layers.Activation(layer.activation, name="activation")
            activation = make_plan(function, scheme, Placement())
    relu = last.function if last.clamp else None
    if placement.relu:
        relu = "relu6" if placement.relu_max else "relu"
    arithmetic = _arithmetic(row, scheme, weights)
    facts = scheme, settings_of(layer, SETTINGS), row, known is None
    return Plan(*facts, arithmetic, weights, output, output_range, relu, activation)


def holding_whole_numbers(spec: QuantSpec) -> QuantSpec:
    """Returns `spec` with a power-of-two scale, on whose grid a whole number stays whole."""
    return dataclasses.replace(spec, power_of_two=True)


def _arithmetic(row: Row, scheme: Scheme, weights: tuple[WeightPlan, ...]) -> Arithmetic:
    if row.view and row.view.has_kernel() and not weights:
        return Arithmetic.FLOAT
    if row.view and weights and weights[0].spec.group_size:  # Few runtime kernels take groups.
        is_dynamic = scheme.activations and not stored_activations(scheme)
        takes_groups = is_dynamic and row.view.product == "dense"
        return Arithmetic.DYNAMIC if takes_groups else Arithmetic.FLOAT
    if stored_activations(scheme):
        return Arithmetic.INTEGER
    if scheme.activations and row.view and row.view.product in _DYNAMIC_PRODUCTS:
        return Arithmetic.DYNAMIC
    return Arithmetic.FLOAT


def _weights(layer: keras.Operation, row: Row, scheme: Scheme) -> tuple[WeightPlan, ...]:
    spec, stored = scheme.weights, stored_activations(scheme)
    is_table = bool(row.view and row.view.is_table)
    if spec and (is_table or not row.view):
        spec = without_groups(spec)
    if (row.range is Range.WEIGHT or is_table) and stored:  # The weights become activations.
        spec = dataclasses.replace(stored, learn_range=False) if row.is_operand else spec
        spec = spec and dataclasses.replace(spec, per_channel=False)
    if spec is None or (row.is_inert and row_of(layer) == INERT):
        return ()
    if row.view:
        return (WeightPlan(spec),) if row.view.has_kernel() else ()
    found = [
        WeightPlan(spec, axis, number, key)
        for number, part in enumerate(keras_api.with_sublayers(layer))
        for key, axis in _own_kernels(part)
    ]
    return tuple({id(weight.find_in(layer).variable): weight for weight in found}.values())


def _output(row: Row, scheme: Scheme, weights: tuple[WeightPlan, ...]) -> QuantSpec | None:
    spec = stored_activations(scheme)
    if spec is None or row.is_inert:
        return None
    has_grid = row.range is Range.WEIGHT and any(
        _schemes.can_read(spec_format(spec), spec_format(weight.spec)) for weight in weights
    )
    return None if has_grid else spec


def has_kernels(layer: keras.Operation) -> bool:
    """Whether there is a weight to round in `layer` or inside it."""
    return any(list(_own_kernels(part)) for part in keras_api.with_sublayers(layer))


def _own_kernels(layer: keras.Layer) -> Iterator[tuple[str | int, int | None]]:
    row = row_of(layer) or COMPUTES
    if row.weights and (layer.built or row.is_operand):
        yield from row.weights.items()
    elif layer.built:
        for number, weight in enumerate(keras_api.own_weights(layer)):
            if len(weight.shape) > 1 and weight.name not in NO_KERNELS:
                yield number, row.view.kernel_axis if row.view else -1
