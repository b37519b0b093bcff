"""Rewrites masks that are added before a softmax into `where(keeps, scores, -1e9)`.

If a range included the -1e9 of a mask, all real scores would fall within one quantization step. In
the `where` form, the quantizers know to leave that number out of every range.
"""

import functools
import json
import numbers
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_qdq._catalog import recipes
from keras_qdq._catalog.moving import RepeatBatch
from keras_qdq._catalog.registry import is_custom, operation_name, row_of
from keras_qdq._catalog.rows import is_float
from keras_qdq._catalog.sizes import FromSizes
from keras_qdq._catalog.softmax import MASKED_OUT, mask_out, masks_out
from keras_qdq._internals.keras_api import Call, copy_operation, producer
from keras_qdq._rewrite.graph import calls_behind, substitute

_RESHAPES = ("ExpandDims", "GetItem", "Reshape", "BroadcastTo", "Squeeze", "Transpose")
_ELEMENTWISE = ("Add", "Subtract", "Multiply", "Rescaling", "Negative", "Log", "OnesLike")
_LOG_OF_NOTHING = -13.0  # A logarithm at or below this masks, as in `log(mask + 1e-6)`.
_TRIAL_SIZE = 8
_SMALLEST_FACTOR = 1e-3  # A penalty of -1e4 still masks after it is multiplied by this.


class _Split(NamedTuple):
    """A sum, split into its ordinary terms and the masks of the values that no penalty hits."""

    terms: list[Any]
    keeps: list[Any]

    def total(self) -> Any:
        terms = sorted(self.terms, key=lambda term: not isinstance(term, keras.KerasTensor))
        return functools.reduce(ops.add, terms)

    def has_scores(self) -> bool:
        return any(isinstance(term, keras.KerasTensor) for term in self.terms)


def without_added_masks(scores: keras.KerasTensor) -> keras.KerasTensor:
    """Returns `scores` with its masks in the `where` form, or `scores` itself if they all are."""
    if (call := producer(scores)) is None:
        return scores
    row = row_of(call.operation)
    operands = row.operands(call.args, call.kwargs) if row else []
    if row and len(operands) == 1 and (_moves(call) or masks_out(row, call.args, call.kwargs)):
        inner = without_added_masks(operands[0])
        return scores if inner is operands[0] else _again(call, operands[0], inner)
    split = _split(scores)
    if not (split.keeps and split.has_scores()):
        return scores
    return functools.reduce(lambda x, keeps: mask_out(keeps, x), split.keeps, split.total())


def _split(x: Any, sign: int = 1, beside: Any = None) -> _Split:
    """Splits `x` into ordinary terms and masks.

    With a `sign` of -1, `x` is to be subtracted. `beside` is the term that `x` is added to.
    """
    if not isinstance(x, keras.KerasTensor):
        return _split_constant(x, sign)
    call = producer(x)
    found = _split_penalty(x, sign, beside) if is_float(x) else None
    found = found or (_split_call(call) if call and is_float(x) and sign > 0 else None)
    return found if found and found.keeps else _Split([x], [])


def _split_call(call: Call) -> _Split | None:
    name, operands = _kind(call), keras.tree.flatten(call.args)
    if name == "Add" and len(operands) == 2:
        first, second = _split(operands[0], 1, operands[1]), _split(operands[1], 1, operands[0])
        return _Split(first.terms + second.terms, first.keeps + second.keeps)
    if name == "Subtract":
        first, second = _split(operands[0]), _split(operands[1], -1)
        if not (first.keeps or second.keeps) or (second.terms and not first.terms):
            return None
        terms = [ops.subtract(first.total(), second.total())] if second.terms else first.terms
        return _Split(terms, first.keeps + second.keeps)
    if name == "Minimum":
        return _split_minimum(*operands) or _split_minimum(*operands[::-1])
    if name == "Where" and len(call.args) == 3:
        return _split_where(*call.args)
    if isinstance(call.operation, FromSizes):
        return _split_recipe(call)
    if name in ("Cast", "ConvertToTensor") or type(call.operation) is RepeatBatch:
        inner = _split(call.args[0])
        return inner._replace(terms=[_cast(term, call.outputs[0].dtype) for term in inner.terms])
    if (x := _scaled_operand(call)) is not None:
        inner = _split(x)
        is_needed = inner.keeps and inner.terms
        return inner._replace(terms=[_again(call, x, inner.total())]) if is_needed else inner
    return _split_move(call) if _moves(call) else None


def _split_where(condition: Any, chosen: Any, other: Any) -> _Split | None:
    is_masked = [(_constant(value) or 0) <= MASKED_OUT for value in (chosen, other)]
    if is_masked[0] == is_masked[1]:
        return None
    kept = other if is_masked[0] else chosen
    inner = _Split([], []) if _constant(kept) == 0 else _split(kept)
    mask = _cast(condition, "bool")
    return _Split(inner.terms, [*inner.keeps, ops.logical_not(mask) if is_masked[0] else mask])


def _split_minimum(scores: Any, ceiling: Any) -> _Split | None:
    """Splits a `minimum` whose `ceiling` masks or does nothing, as `(2 * mask - 1) * 1e9` does."""
    if not (isinstance(scores, keras.KerasTensor) and isinstance(ceiling, keras.KerasTensor)):
        return None
    calls, flags = _chain(ceiling)
    off, on = _evaluate(calls, [0.0, 1.0])
    if min(off, on) > MASKED_OUT or max(off, on) < -MASKED_OUT or not _is_given(flags):
        return None
    inner = _split(scores)
    return _Split(inner.terms, [*inner.keeps, _mask_from(calls, flags, on > off)])


def _scaled_operand(call: Call) -> keras.KerasTensor | None:
    """Returns the operand that `call` scales by a positive number or a learned temperature."""
    name, operands = _kind(call), keras.tree.flatten(call.args)
    if name == "Rescaling":
        return operands[0] if np.all(np.asarray(call.operation.scale) >= _SMALLEST_FACTOR) else None
    orders = {
        "Multiply": [operands, operands[::-1]],
        "Divide": [operands],
        "TrueDivide": [operands],
    }
    for x, factor, *_ in orders.get(name, ()):
        # A weight has no batch axis and no axis for the keys.
        if isinstance(factor, keras.KerasTensor):
            is_scale = is_float(factor) and factor.shape[-1:] in ((), (1,)) and all(factor.shape)
        else:
            is_scale = bool(np.all(np.asarray(factor) >= _SMALLEST_FACTOR))
        if is_scale and isinstance(x, keras.KerasTensor):
            return x
    return None


def _split_move(call: Call) -> _Split | None:
    x = call.args[0]
    inner = _split(x)
    if not inner.keeps:
        return None
    terms = [_again(call, x, inner.total())] if inner.has_scores() else inner.terms
    if (row := row_of(call.operation)) and row.is_inert:
        return _Split(terms, inner.keeps)
    masks = [_broadcast(mask, x, inner) for mask in inner.keeps]
    if any(mask is None for mask in masks) or (inner.terms and not inner.has_scores()):
        return None
    return _Split(terms, [_again(call, x, mask) for mask in masks])


def _broadcast(mask: Any, x: keras.KerasTensor, parts: _Split) -> Any:
    """Returns `mask` in the shape of `x`, or None if it would have to repeat along a free size."""
    while len(mask.shape) < len(x.shape):
        mask = ops.expand_dims(mask, 0)
    sizes = list(zip(mask.shape, x.shape, strict=True))
    if any(own == 1 and size is None for own, size in sizes[1:]):
        return None
    if max(repeats := [size if own == 1 and size else 1 for own, size in sizes]) > 1:
        mask = ops.tile(mask, repeats)
    if sizes[0] != (1, None):
        return mask
    return RepeatBatch(dtype="bool")(mask, parts.total()) if parts.has_scores() else None


def _split_penalty(x: keras.KerasTensor, sign: int, beside: Any) -> _Split | None:
    """Splits a function of one mask, such as `(1 - mask) * -1e9`, by trying it on 0, 0.5 and 1."""
    calls, flags = _chain(x)
    with np.errstate(all="ignore"):
        off, between, on = sign * _evaluate(calls, [0.0, 0.5, 1.0])
    has_log = "Log" in map(_kind, calls)
    limit = _LOG_OF_NOTHING if has_log else MASKED_OUT
    is_binary = flags.dtype == "bool" or between <= MASKED_OUT or (_is_given(flags) and not has_log)
    if is_binary and (off <= limit) != (on <= limit):
        mask = _mask_from(calls, flags, kept := off <= limit)
        rest = float(sign * (on if kept else off))
        return _Split([rest] if rest else [], [mask])
    # A logarithm or a float input may hold other values beside the mask's, so the mask has to be
    # found from the data at run time.
    is_logarithm = has_log and off <= limit < between and _is_given(flags)
    is_input = (off, between, on) == (0, 0.5, 1) and _is_bias(flags, beside)
    if sign < 0 or not (is_logarithm or is_input):
        return None
    if is_float(flags):
        keeps = ops.greater(x, max(float(off) + 0.01, MASKED_OUT) if is_logarithm else MASKED_OUT)
    else:
        keeps = ops.logical_not(_mask_from(calls, flags, 0))
    return _Split([ops.where(keeps, x, 0.0)], [keeps])


def _mask_from(calls: list[Call], flags: keras.KerasTensor, kept: Any) -> keras.KerasTensor:
    """Returns the mask `flags == kept`, in the shape that `calls` give to `flags`."""
    mask = ops.equal(flags if is_float(flags) else ops.cast(flags, "int32"), int(kept))
    for call in calls:
        mask = _again(call, call.inputs[0], mask) if _kind(call) in _RESHAPES else mask
    return mask


def _is_given(x: keras.KerasTensor) -> bool:
    """Whether `x` holds whole numbers, or the unchanged values of an input."""
    return not is_float(x) or all(map(_moves, calls_behind(x)))


def _is_bias(x: keras.KerasTensor, scores: Any) -> bool:
    """Whether `x` is a float input that is only added to computed scores, and so may be a mask."""
    if not (is_float(x) and producer(x) is None and isinstance(scores, keras.KerasTensor)):
        return False
    read = {id(y) for call in calls_behind(scores) for y in call.inputs}
    return not _is_given(scores) and id(x) not in read


def _chain(x: keras.KerasTensor) -> tuple[list[Call], keras.KerasTensor]:
    """Returns the elementwise ops and reshapes that made `x` from one tensor, and that tensor."""
    calls: list[Call] = []
    while (call := producer(x)) and len(call.inputs) == 1 and x.dtype != "bool":
        name, others = _kind(call), [v for v in call.args if v is not call.inputs[0]]
        if name == "Rescaling":
            others = [call.operation.scale, call.operation.offset]
        is_elementwise = name in _ELEMENTWISE and None not in map(_number, others)
        is_cast = name in ("Cast", "ConvertToTensor") and is_float(x)
        if not (is_elementwise or is_cast or name in _RESHAPES):
            break
        calls.append(call)
        x = call.inputs[0]
    return calls[::-1], x


def _evaluate(calls: list[Call], values: list[float]) -> np.ndarray:
    with tf.init_scope():
        y = tf.constant(values)
        for call in (call for call in calls if _kind(call) in _ELEMENTWISE):
            args = [y if isinstance(v, keras.KerasTensor) else _number(v) for v in call.args]
            y = tf.cast(call.operation.call(*args), tf.float32)
        return np.asarray(y)


def _constant(value: Any) -> float | None:
    """Returns the single number that fills `value`, which may be like `ones_like(x) * -1e9`."""
    if not isinstance(value, keras.KerasTensor):
        return _number(value)
    calls, _ = _chain(value)
    return float(_evaluate(calls, [0.0])[0]) if "OnesLike" in map(_kind, calls) else None


def _kind(call: Call) -> str:
    is_known_layer = not is_custom(call.operation) and isinstance(call.operation, keras.Layer)
    return type(call.operation).__name__ if is_known_layer else operation_name(call.operation) or ""


def _moves(call: Call) -> bool:
    """Whether the call only rearranges one tensor, or returns it unchanged."""
    row = row_of(call.operation)
    is_reshape = _kind(call) in (*_RESHAPES, "Flatten", "Permute", "Swapaxes", "Moveaxis")
    is_inert = row is not None and row.is_inert and is_float(call.outputs[0])
    return len(call.inputs) == 1 and (is_reshape or is_inert)


def _again(call: Call, old: keras.KerasTensor, new: Any) -> Any:
    """Repeats the call with `new` in place of `old`."""
    is_layer = isinstance(call.operation, keras.Layer)
    operation = call.operation if is_layer else copy_operation(call.operation)
    args, kwargs = substitute((call.args, call.kwargs), lambda x: new if x is old else x)
    return operation(*args, **kwargs)


def _cast(x: Any, dtype: str) -> Any:
    is_other = hasattr(x, "dtype") and keras.backend.standardize_dtype(x.dtype) != dtype
    return ops.cast(x, dtype) if is_other else x


def _split_constant(value: Any, sign: int) -> _Split:
    keeps = sign * np.asarray(value) > MASKED_OUT
    if keeps.all() or not keeps.any():
        return _Split([value], [])
    rest = tf.where(keeps, value, 0.0)
    return _Split([rest] if np.any(rest) else [], [tf.constant(keeps)])


def _split_recipe(call: Call) -> _Split | None:
    layer = call.operation
    recipe = json.loads(layer.recipe)
    try:
        values = np.asarray(recipes.run(recipes.for_size(recipe, _TRIAL_SIZE)))
    except tf.errors.InvalidArgumentError:
        return None
    if not np.any(values <= MASKED_OUT):
        return None

    def extended(dtype: str, *steps: dict[str, Any]) -> keras.KerasTensor:
        config = {"recipe": json.dumps([*recipe, *steps]), "result_type": dtype}
        return FromSizes(shape=layer.shape, **config)(*call.args, **call.kwargs)

    last, limit, zero, kept = ([len(recipe) + n, 0] for n in range(-1, 3))
    steps = [recipes.constant(values.dtype.type(number)) for number in (MASKED_OUT, 0)]
    steps.append({"op": "Greater", "inputs": [last, limit], "attrs": {}})
    rest = {"op": "SelectV2", "inputs": [kept, last, zero], "attrs": {}}
    has_rest = np.any(values[values > MASKED_OUT])
    terms = [extended(layer.result_type, *steps, rest)] if has_rest else []
    return _Split(terms, [extended("bool", *steps)])


def _number(value: Any) -> Any:
    is_scalar = not isinstance(value, keras.KerasTensor) and getattr(value, "shape", None) == ()
    return float(value) if is_scalar or isinstance(value, numbers.Real) else None
