"""Rotates a residual stream, so that its outliers are spread over all channels.

A normalization commutes with a rotation that preserves the mean. So if the stream is read only
through normalizations, the layers that write it can be rotated, and the layers that read it rotated
back, as in QuaRot (Ashkboos et al., 2024). The rotation here also gives the huge tokens the same
size in every channel. A range then clips all their channels alike, which preserves their direction.
"""

from typing import NamedTuple

import keras
import numpy as np

from keras_qdq._catalog.scaling import ChannelScale
from keras_qdq._tuning import editing
from keras_qdq._tuning.residuals import Tokens, Wiring, has_kernel, runs_op
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._quantized import Quantized

_MOST_ZEROS = 0.05
"""A kernel with a larger share of zeros has been pruned, and a rotation would fill them in."""


class _Stream(NamedTuple):
    inside: list[Quantized]
    writers: list[Quantized]
    readers: list[Quantized]


def rotate_streams(model: keras.Layer, tokens: dict[Quantized, Tokens]) -> int:
    """Rotates the residual streams that have huge tokens, and returns how many it has rotated.

    The caller must check that the model's outputs are unchanged. They change if a reader of the
    stream does not commute with the rotation, as when the stream is an output of the model.
    """
    wiring, editable = Wiring(model), editing.sole_readers(model)
    pending, count = [total for total, own in tokens.items() if own.has_huge_ones], 0
    while pending:
        stream = _stream_around(pending[0], wiring)
        largest = [x for total in pending if total in stream.inside for x in tokens[total].largest]
        pending = [total for total in pending if total not in stream.inside]
        scales = [w for w in stream.inside if isinstance(w.layer, ChannelScale)]
        behind = {scale: _kernels_behind(scale, wiring) for scale in scales}
        width = len(largest[0])
        is_editable = {*stream.writers, *stream.readers, *scales} <= set(editable)
        if is_editable and all(behind.values()) and _can_rotate(stream, width):
            for scale, kernels in behind.items():
                _fold(scale.layer, [_linear(kernel) for kernel in kernels])
            keeps_mean = any(runs_op(wrapper, "subtract") for wrapper in stream.inside)
            _rotate(stream, _flattening_rotation(np.array(largest), keeps_mean))
            count += 1
    return count


def _stream_around(start: Quantized, wiring: Wiring) -> _Stream:
    """Collects the stream in both directions from `start`, up to the layers that have weights."""
    stream = _Stream([start], [], [])

    def note(wrapper: Quantized, ends: list[Quantized]) -> None:
        own = ends if wrapper.weight_quantizers else stream.inside
        own += [wrapper] * (wrapper not in own)

    for wrapper in stream.inside:  # The list grows on the way.
        for operand in wiring.operands[wrapper]:
            note(operand, stream.writers)
        for reader in (r for w in (wrapper, *wiring.operands[wrapper]) for r in wiring.readers[w]):
            note(reader, stream.readers)
    return stream


def _kernels_behind(wrapper: Quantized, wiring: Wiring) -> list[Quantized]:
    """Returns the linear layers that read `wrapper`, or none if a sum reads it too, as in BERT."""
    found = []
    for reader in wiring.readers[wrapper]:
        if has_kernel(reader):
            found.append(reader)
        elif len(wiring.operands[reader]) == 1 and (more := _kernels_behind(reader, wiring)):
            found += more
        else:
            return []
    return found


def _linear(wrapper: Quantized) -> LinearStep:
    step = wrapper.step()
    assert isinstance(step, LinearStep)
    return step


def _can_rotate(stream: _Stream, width: int) -> bool:
    def has_axis(wrapper: Quantized, axis: int) -> bool:
        if not has_kernel(wrapper):  # A constant from a layer's code would not be copied back.
            is_held = None not in wrapper.placement.source_weights and axis == -1
            return is_held and all(w.shape[-1] == width for w in wrapper.float_weights())
        kernel = np.asarray(_linear(wrapper).view.kernel())
        return kernel.shape[axis] == width and np.mean(kernel == 0) <= _MOST_ZEROS

    ends = [(w, -1) for w in stream.writers] + [(w, -2) for w in stream.readers]
    return all(has_axis(*end) for end in ends)


def _fold(scale: ChannelScale, readers: list[LinearStep]) -> None:
    """Moves the gain and the bias of a norm into the layers that read it."""
    for step in readers:
        kernel = np.asarray(step.view.kernel())
        if scale.bias is not None and editing.can_shift(step):
            shift = np.asarray(scale.bias) @ kernel
            editing.shift_product(step, shift.reshape(-1, kernel.shape[-1]).sum(axis=0))
        editing.set_kernel(step, kernel * np.reshape(scale.gain, (-1, 1)))
    for variable, value in ((scale.gamma, 1), (scale.beta, 0)):
        if variable is not None:
            variable.assign(np.full(variable.shape, value, variable.dtype))


def _flattening_rotation(huge: np.ndarray, keeps_mean: bool) -> np.ndarray:
    """Returns a rotation that maps the main direction of the rows of `huge` to a vector of ±1.

    All other directions are mixed at random.
    """
    rng, width = np.random.default_rng(0), huge.shape[1]

    def basis(direction: np.ndarray) -> np.ndarray:
        columns = [*[np.ones(width)] * keeps_mean, direction, *rng.normal(size=(width, width))]
        q, r = np.linalg.qr(np.column_stack(columns[:width]))
        return q * np.sign(np.diag(r))

    main = np.linalg.svd(np.float64(huge), full_matrices=False)[2][0]
    return (basis(main) @ basis(rng.permutation(width) % 2 * 2 - 1).T).astype(np.float32)


def _rotate(stream: _Stream, rotation: np.ndarray) -> None:
    for writer in stream.writers:
        if has_kernel(writer):
            editing.mix_outputs(_linear(writer), rotation)
        else:
            for weight in writer.float_weights():
                weight.assign(np.asarray(weight) @ rotation)
    for step in (_linear(reader) for reader in stream.readers):
        editing.set_kernel(step, rotation.T @ np.asarray(step.view.kernel()))
