"""Finds values that must not be rounded: ids, categories, sentinels, divisors and raw features.

A float counts as an id if something casts, floors or compares it, and if no learned weight lies
between it and the model's input or an integer.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable

import keras
import tensorflow as tf

from keras_qdq._catalog.parts import Primitive
from keras_qdq._catalog.registry import operation_name, row_of
from keras_qdq._catalog.rows import is_float
from keras_qdq._catalog.selecting import is_comparison
from keras_qdq._catalog.sizes import FromSizes
from keras_qdq._catalog.softmax import masks_out
from keras_qdq._catalog.tables import Weight
from keras_qdq._internals import keras_api
from keras_qdq._internals.keras_api import Call
from keras_qdq._rewrite.flatten import FlatModel
from keras_qdq._rewrite.graph import tensors_in
from keras_qdq._rewrite.loops import FlatLoop
from keras_qdq._rewrite.rehearsal import Rehearsal, rehearse
from keras_qdq._schemes import stored_activations


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Ops that treat their input as discrete. The last few are listed since they hide what they do.
_DISCRETE = _ops("""Equal NotEqual Less LessEqual Greater GreaterEqual IsNan IsInf IsFinite Floor
    Ceil Round Rint Sign FloorDiv FloorMod TruncateMod Bucketize UpperBound LowerBound Unique
    AsString Bitcast PyFunc PyFuncStateless EagerPyFunc PartitionedCall
    StatefulPartitionedCall""")
_MIXING = _ops("MatMul BatchMatMulV2 Einsum Conv2D Conv3D DepthwiseConv2dNative Shape Size Rank")
_KEEP_ZERO = _ops("Identity Cast Reshape ExpandDims Squeeze BroadcastTo Abs Sqrt Square")
_DIVIDING = _ops("RealDiv Div FloorDiv FloorMod TruncateMod")
_WITH_POLE = _ops("Reciprocal Inv Rsqrt Log")

IDS = "its values are ids, categories or sentinels"
DIVISOR = "it computes a divisor"
SIZES = "it computes its values from a size"
RAW = "it comes no later than a leading Normalization, where features still differ in size"


@dataclasses.dataclass
class Unrounded:
    calls: dict[Call, str] = dataclasses.field(default_factory=dict)
    """The calls that stay in float, and why."""
    ids: set[int] = dataclasses.field(default_factory=set)
    """The `id()` of each tensor that holds ids in at least some of its elements."""
    id_operands: dict[Call, set[int]] = dataclasses.field(default_factory=dict)
    """For a call that reads ids, their positions among its tensors."""
    divisors: dict[Call, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    """For a call that divides, the divisors' positions among its tensors."""


def find_unrounded(flat: FlatModel) -> Unrounded:
    found = Unrounded()
    _find_ids(flat, found)
    _find_divisors(flat, found)
    _find_raw_features(flat, found)
    for call in flat.graph.calls:
        if isinstance(call.operation, FromSizes):
            found.calls[call] = SIZES
    return found


def _find_ids(flat: FlatModel, found: Unrounded) -> None:
    calls = flat.graph.calls
    unlearned = _keys(tensors_in(flat.inputs))
    read_as_ids: set[int] = set()
    for call in calls:
        floats = _keys(filter(is_float, call.inputs))
        if positions := _read_as_ids(call, unlearned):
            found.id_operands[call] = positions
            if (row := row_of(call.operation)) and row.is_discrete:
                found.calls[call] = IDS
            read_as_ids |= _keys(call.inputs[n] for n in positions)
        if (row := row_of(call.operation)) and row.inherits_range:
            has_fill = row.fill_values(call.args, call.kwargs)
            is_unlearned = bool(has_fill or floats & unlearned or not floats)
        else:
            is_unlearned = floats <= unlearned and not keras_api.learnable_weights(call.operation)
        if is_unlearned:
            unlearned |= _keys(call.outputs)

    # Forward pass: a known id stays unrounded on its way to an output, and a sentinel stays
    # unrounded until it is replaced.
    known, from_integers, needed = set(read_as_ids), set[int](), set(read_as_ids)
    for call in calls:
        inputs, outputs = _keys(call.inputs), _keys(call.outputs)
        if type(call.operation).__name__ in ("Where", "Multiply") and inputs & known:
            if _masks_out(call):
                needed |= inputs & known & unlearned
            elif _keys(filter(is_float, call.inputs)) <= unlearned:
                found.calls[call] = IDS
        elif _moves(call) and call not in found.id_operands:
            known |= outputs if inputs & known & unlearned else set()
            makes_ids = not any(map(is_float, call.inputs)) and not _fills_small_numbers(call)
            if inputs & from_integers or makes_ids:
                from_integers |= _keys(filter(is_float, call.outputs))
    needed |= (known | from_integers) & _keys(tensors_in(flat.graph.outputs))

    for call in reversed(calls):
        outputs = _keys(filter(is_float, call.outputs))
        if call in found.calls or (outputs & needed and (_moves(call) or outputs <= unlearned)):
            found.calls[call] = IDS
            needed |= _keys(call.inputs)
    found.ids = needed


def _masks_out(call: Call) -> bool:
    """Whether the call writes a "masked out" number such as -1e9.

    Such a call must be quantized, since in float that number would ruin its reader's range.
    """
    row = row_of(call.operation)
    return row is not None and masks_out(row, call.args, call.kwargs)


def _fills_small_numbers(call: Call) -> bool:
    """Whether the call picks among numbers that codes can hold, like `where(flags, 1.0, -1.0)`."""
    row = row_of(call.operation)
    return bool(row and 0 < max(map(abs, row.fill_values(call.args, call.kwargs)), default=0) < 128)


def _read_as_ids(call: Call, unlearned: set[int]) -> set[int]:
    layer, row = call.operation, row_of(call.operation)
    floats = {n: x for n, x in enumerate(call.inputs) if is_float(x)}
    is_cast = operation_name(layer) == "Cast" and not is_float(call.outputs[0])
    if is_cast or (row is not None and row.reads_ids):
        return set(floats)
    suspects = {n: x for n, x in floats.items() if id(x) in unlearned}
    if row is not None and row.is_discrete:
        return set(suspects)
    if is_comparison(layer) and len(suspects) < len(floats):  # No id equals a learned value.
        return set()
    computes = row is not None and (row.view or row.function or row.absorbs_clamp)
    if not suspects or computes or isinstance(layer, Primitive):
        return set()
    run = rehearse(layer, call.args, call.kwargs)
    return {
        n
        for n, x in suspects.items()
        if run is None or run.reaches(x, _is_discrete, lambda op: op.type not in _MIXING)
    }


def _is_discrete(op: tf.Operation, _: tf.Tensor) -> bool:
    return op.type in _DISCRETE or (op.type == "Cast" and not op.outputs[0].dtype.is_floating)


def _find_raw_features(flat: FlatModel, found: Unrounded) -> None:
    """Keeps a leading `Normalization` and the calls before it in float.

    One range for all raw features would lose the small ones. Inputs of bytes fit a range already.
    """
    raw = _keys(x for x in tensors_in(flat.inputs) if x.dtype not in ("uint8", "int8", "bool"))
    before, wanted = [], set[int]()
    for call in flat.graph.calls:
        layer, inputs = call.operation, _keys(call.inputs)
        if not inputs & raw or _keys(filter(is_float, call.inputs)) - raw:
            continue
        if isinstance(layer, keras.layers.Normalization) and not layer.invert:
            wanted |= _keys(call.outputs)
        elif getattr(layer, "weights", None) or isinstance(layer, FlatLoop):
            continue
        else:
            raw |= _keys(call.outputs)
        before.append(call)
    for call in reversed(before):
        if wanted & _keys(call.outputs):
            wanted |= _keys(call.inputs)
            if stored_activations(flat.origin(call).scheme):
                found.calls[call] = RAW


def _find_divisors(flat: FlatModel, found: Unrounded) -> None:
    """Keeps the calls that serve only a divisor in float, since the division runs in float too."""
    uses = collections.Counter(id(x) for call in flat.graph.calls for x in call.inputs)
    uses.update(map(id, tensors_in(flat.graph.outputs)))
    as_divisor: collections.Counter[int] = collections.Counter()
    for call in reversed(flat.graph.calls):
        layer, row = call.operation, row_of(call.operation)
        if not stored_activations(flat.origin(call).scheme):
            continue
        is_weight = isinstance(layer, Weight)
        outputs = _keys(call.outputs)
        if (
            any(as_divisor[key] for key in outputs)
            and all(as_divisor[key] == uses[key] for key in outputs)
            and (is_weight or not getattr(layer, "weights", None))
        ):
            found.calls.setdefault(call, DIVISOR)
            as_divisor.update(() if is_weight else map(id, call.inputs))
        if row is None and (run := rehearse(layer, call.args, call.kwargs)):
            found.divisors[call] = _reaching(call, run, _divides_by)
            # `divide_no_nan` has its own answer for 0, so its divisor needs no guard.
            positions = {*found.divisors[call], *_reaching(call, run, _safely_divides_by)}
            if call not in found.calls:
                as_divisor.update(id(call.inputs[n]) for n in positions)


def _reaching(call: Call, run: Rehearsal, is_goal: Callable[..., bool]) -> tuple[int, ...]:
    return tuple(
        n
        for n, x in enumerate(tensors_in(call.args))
        if is_float(x) and run.reaches(x, is_goal, lambda op: op.type in _KEEP_ZERO)
    )


def _safely_divides_by(op: tf.Operation, x: tf.Tensor) -> bool:
    return op.type == "DivNoNan" and op.inputs[1] is x


def _divides_by(op: tf.Operation, x: tf.Tensor) -> bool:
    if op.type == "Pow":
        exponent = tf.get_static_value(op.inputs[1])
        return exponent is not None and bool((exponent < 0).any())
    return op.type in _WITH_POLE or (op.type in _DIVIDING and op.inputs[1] is x)


def _moves(call: Call) -> bool:
    row = row_of(call.operation)
    return row is not None and row.inherits_range


def _keys(tensors: Iterable[keras.KerasTensor]) -> set[int]:
    return set(map(id, tensors))
