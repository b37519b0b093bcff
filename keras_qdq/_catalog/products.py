"""Products of two tensors, neither of which is a layer's kernel."""

import string
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import CannotExpand, Parts, Tensor, require_floats
from keras_qdq._catalog.registry import DeviceOp, Usage
from keras_qdq._catalog.rows import COMPUTES
from keras_qdq._graph.shapes import einsum_labels

_GRAY = 0.2989, 0.587, 0.114
_LONGEST_RUNNING_SUM = 1024
"""The longest `cumsum` to expand. Its matrix has length squared entries, here a megabyte."""

registry.add_layers(COMPUTES, "Dot")
registry.add_operations(COMPUTES, "Matmul Einsum Tensordot")


@registry.runs_as("Matmul")
def _matmul_op(usage: Usage) -> DeviceOp | None:
    if len(usage.shapes) != 2:
        return None
    rows, columns = (label * (len(own) > 1) for label, own in zip("ik", usage.shapes, strict=True))
    first, second = ("..." * bool(own) for own in (rows, columns))
    equation = f"{first}{rows}j,{second}j{columns}->...{rows}{columns}"
    return DeviceOp("einsum", {"equation": equation})


@registry.runs_as("Tensordot")
def _tensordot_op(usage: Usage) -> DeviceOp | None:
    axes = usage.layer.axes
    pairs = ([*range(-axes, 0)], [*range(axes)]) if isinstance(axes, int) else axes
    return _contraction(usage.shapes, *pairs) if len(usage.shapes) == 2 else None


@registry.runs_as("Dot")
def _dot_op(usage: Usage) -> DeviceOp | None:
    if len(usage.shapes) != 2 or usage.layer.normalize:
        return None
    if len(usage.shapes[0]) == len(usage.shapes[1]) == 2:
        return rowwise_product(lambda a, b: [a, tf.expand_dims(b, -2)])
    first, second = (keras.tree.flatten(usage.layer.axes) * 2)[:2]
    return _contraction(usage.shapes, first, second, has_batch=True)


def _contraction(shapes: Any, axes: Any, other_axes: Any, has_batch: bool = False) -> DeviceOp:
    """Returns the product that sums over these pairs of axes, and keeps all others in order."""
    letters, flatten, batch = iter(string.ascii_letters), keras.tree.flatten, [0] * has_batch
    first, second = ([next(letters) for _ in shape] for shape in shapes)
    for own, other in zip(flatten([axes, batch]), flatten([other_axes, batch]), strict=True):
        second[other] = first[own]
    kept = first[:has_batch] + [a for a in first + second if (first + second).count(a) == 1]
    return DeviceOp("einsum", {"equation": f"{''.join(first)},{''.join(second)}->{''.join(kept)}"})


def rowwise_product(arrange: Callable[..., Any]) -> DeviceOp:
    """Returns the dot product along the last axis, which leaves that axis with a size of 1."""
    return DeviceOp("einsum", {"equation": "...i,...ji->...j"}, arrange=arrange)


@registry.runs_as("Einsum")
def _einsum_op(usage: Usage) -> DeviceOp | None:
    """Returns a matrix product if the einsum sums only over axes that both operands have."""
    equation = usage.layer.subscripts.replace(" ", "")
    operands, arrow, result = equation.replace(".", "").partition("->")
    if not (arrow and len(labels := operands.split(",")) == len(usage.shapes) == 2):
        return None
    a, b = (set(axes) - set(result) for axes in labels)
    has_diagonal = any(len(set(axes)) < len(axes) for axes in labels)
    return DeviceOp("einsum", {"equation": equation}) if a and a == b and not has_diagonal else None


@registry.expands("Einsum")
def _einsum(parts: Parts, *operands: Any) -> Tensor:
    """Expands an einsum into products of two operands, summing each label as early as possible."""
    require_floats(*operands)
    equation = parts.source.subscripts.replace(" ", "")
    if _einsum_op(Usage(parts.source, [x.shape for x in operands])):
        raise CannotExpand("it is a single operation already")
    if "->" not in equation:
        single = sorted(a for a in equation if a.isalpha() and equation.count(a) == 1)
        equation += "->" + "..." * ("." in equation) + "".join(single)
    unused = [a for a in string.ascii_letters if a not in equation]
    letters = str.maketrans(string.digits, "".join(unused[:10]))
    ranks = [len(x.shape) for x in operands]
    *terms, result = (term.translate(letters) for term in einsum_labels(equation, ranks))
    if any(len(set(term)) < len(term) for term in terms):
        raise CannotExpand("it takes a diagonal")
    y, labels = _summed(operands[0], terms[0], "".join(terms[1:]) + result)
    for number, x in enumerate(operands[1:], 1):
        later = "".join(terms[number + 1 :]) + result
        x, own = _summed(x, terms[number], labels + later)
        kept = "".join(a for a in dict.fromkeys(result + later) if a in labels + own)
        if set(labels) <= set(kept):
            y = ops.multiply(_spread(y, labels, kept), _spread(x, own, kept))
        else:
            y = ops.einsum(f"{labels},{own}->{kept}", y, x)
        labels = kept
    return _spread(y, labels, result)


def _summed(x: Any, labels: str, needed: str) -> tuple[Any, str]:
    """Sums over the axes whose labels are not `needed`. Also returns the labels that are left."""
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return ops.sum(x, axes) if axes else x, "".join(a for a in labels if a in needed)


def _spread(x: Any, labels: str, wanted: str) -> Any:
    """Puts the axes in the `wanted` order, with a size of 1 for each label that `x` lacks."""
    order = [labels.index(label) for label in wanted if label in labels]
    x = x if order == sorted(order) else ops.transpose(x, order)
    missing = [axis for axis, label in enumerate(wanted) if label not in labels]
    return ops.expand_dims(x, missing) if missing else x


@registry.expands("Dot", "Inner")
def _dot(parts: Parts, a: Any, b: Any) -> Tensor:
    require_floats(a, b)
    first, second = (len(getattr(x, "shape", np.shape(x))) for x in (a, b))
    if not (first and second):
        return ops.multiply(a, b)
    is_matrix = second > 1 and registry.operation_name(parts.source) == "Dot"
    return ops.tensordot(a, b, ([first - 1], [second - 1 - is_matrix]))


@registry.expands("Outer")
def _outer(parts: Parts, a: Any, b: Any) -> Tensor:
    return ops.multiply(ops.reshape(a, (-1, 1)), ops.reshape(b, (1, -1)))


@registry.expands("Cumsum")
def _running_sum(parts: Parts, x: Tensor) -> Tensor:
    require_floats(x)
    axis = parts.source.axis
    if axis is None or (x.shape[axis] or np.inf) > _LONGEST_RUNNING_SUM:
        raise CannotExpand(f"its axis has an unknown size, or over {_LONGEST_RUNNING_SUM} values")
    return times_matrix(x, np.tri(x.shape[axis]), axis)


@registry.expands("RGBToGrayscale")
def _grayscale(parts: Parts, images: Tensor) -> Tensor:
    require_floats(images)
    axis = -1 if parts.source.data_format == "channels_last" else -3
    return times_matrix(images, np.array([_GRAY if images.shape[axis] == 3 else [1]]), axis)


def times_matrix(x: Tensor, matrix: np.ndarray, axis: int) -> Tensor:
    """Multiplies each vector along `axis` by a constant matrix, from the left."""
    labels = string.ascii_lowercase[: len(x.shape)]
    equation = f"{labels},z{labels[axis]}->{labels.replace(labels[axis], 'z')}"
    return ops.einsum(equation, x, matrix.astype(np.float32) if x.dtype != "float64" else matrix)
