"""`where(keeps, scores, -1e9)` for `scores + penalty`, whose range would drown the scores."""

import functools
import json
import numbers
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_qdq._catalog import recipes
from keras_qdq._catalog.attention import MASKED_OUT, mask_out
from keras_qdq._catalog.moving import RepeatBatch
from keras_qdq._catalog.registry import operation_name
from keras_qdq._catalog.rows import is_float
from keras_qdq._catalog.sizes import FromSizes
from keras_qdq._internals.keras_api import Call, copy_operation, producer

_RESHAPES = ("ExpandDims", "GetItem", "Reshape", "BroadcastTo")
_TRIAL_SIZE = 8


class _Split(NamedTuple):
    """A sum, as its ordinary terms and the masks of the values that its penalties leave alone."""

    terms: list[Any]
    keeps: list[Any]


def without_added_masks(scores: keras.KerasTensor) -> keras.KerasTensor:
    terms, keeps = _split(scores)
    if not keeps or not any(isinstance(term, keras.KerasTensor) for term in terms):
        return scores
    terms.sort(key=lambda term: not isinstance(term, keras.KerasTensor))
    return functools.reduce(lambda x, m: mask_out(m, x), keeps, functools.reduce(ops.add, terms))


def _split(x: Any) -> _Split:
    if not isinstance(x, keras.KerasTensor):
        return _split_constant(x)
    call = producer(x) if is_float(x) else None
    found = call and _split_call(call)
    return found if found and found.keeps else _Split([x], [])


def _split_call(call: Call) -> _Split | None:
    name, values = operation_name(call.operation), list(map(_number, call.args))
    if name == "Add":
        first, second = map(_split, call.args)
        return _Split(first.terms + second.terms, first.keeps + second.keeps)
    if name == "Subtract" and (product := producer(call.args[1])):
        if keeps := _unpenalized(product, sign=-1):
            return _Split((first := _split(call.args[0])).terms, first.keeps + keeps)
        return None
    if name in ("Cast", "ConvertToTensor") or type(call.operation) is RepeatBatch:
        return _split(call.args[0])
    if name in _RESHAPES:
        terms, keeps = _split(call.args[0])
        return None if terms else _Split([], [_again(call, mask) for mask in keeps])
    if name == "Where" and 0 in values[1:] and min(v or 0 for v in values[1:]) <= MASKED_OUT:
        mask = ops.cast(call.args[0], "bool")
        return _Split([], [mask if values[1] > values[2] else ops.logical_not(mask)])
    if isinstance(call.operation, FromSizes):
        return _split_recipe(call)
    return _Split([], _unpenalized(call, sign=1))


def _again(call: Call, x: Any) -> Any:
    return copy_operation(call.operation)(x, *call.args[1:])


def _unpenalized(call: Call, sign: int) -> list[keras.KerasTensor]:
    """For `flags * -1e9`, with flags of 0 or 1: the mask of the zeros."""
    values = list(map(_number, call.args))
    is_huge = any(value and value * sign <= MASKED_OUT for value in values)
    if operation_name(call.operation) != "Multiply" or not is_huge:
        return []
    flags, kept = call.args[values.index(None)], 0
    while is_float(flags) and (before := producer(flags)):
        name = operation_name(before.operation)
        if name == "Subtract" and _number(before.args[0]) == 1:
            flags, kept = before.args[1], 1 - kept
        elif name == "Cast":
            flags = before.args[0]
        else:
            break
    return [ops.equal(flags if is_float(flags) else ops.cast(flags, "int32"), kept)]


def _split_constant(value: Any) -> _Split:
    keeps = np.asarray(value) > MASKED_OUT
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
