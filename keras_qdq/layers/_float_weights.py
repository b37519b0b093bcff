"""What a model records of its float weights: their values before rounding, and if they trained."""

import zlib
from collections.abc import Iterable, Iterator

import keras
import numpy as np

from keras_qdq._internals import keras_api
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._quantized import Quantized

_UNTRAINED, _SHIFT = "untrained", "shift_"
_VALUES_IN_A_FINGERPRINT = 4096  # Of each variable.


def fingerprint(variables: Iterable[keras.Variable]) -> int:
    """Returns a checksum that changes when training or loading changes these variables."""
    result = 0
    for variable in variables:
        values = np.asarray(keras_api.stored_value(variable)).reshape(-1)
        stride = max(len(values) // _VALUES_IN_A_FINGERPRINT, 1)
        result = zlib.crc32(values[::stride].tobytes(), result)
    return result


def note_untrained(model: keras.Layer) -> None:
    """Records that the weights, as they are now, have not been trained with rounding."""
    for wrapper, present in _fingerprints(model):
        wrapper.records[_UNTRAINED] = np.asarray(present, np.int64)


def has_trained(model: keras.Layer) -> bool:
    """Whether the weights have changed since `note_untrained`.

    A model with no such record, as from a file of format version 2, counts as trained.
    """
    return any(w.records.get(_UNTRAINED) != present for w, present in _fingerprints(model))


def _fingerprints(model: keras.Layer) -> Iterator[tuple[Quantized, int]]:
    for wrapper in layers_of(model, Quantized):
        if weights := keras_api.learnable_weights(wrapper.layer):
            yield wrapper, fingerprint(weights)


def note_shifts(model: keras.Layer, before: dict[int, np.ndarray]) -> None:
    """Records how far rounding has moved each weight. `before` is keyed by the variables' ids."""
    before = dict(before)
    for wrapper in _with_kernels(model):
        for n, weight in enumerate(wrapper.float_weights()):
            if id(weight) in before and np.any(shift := weight.numpy() - before.pop(id(weight))):
                wrapper.records[f"{_SHIFT}{n}"] = shift


def shifts_of(model: keras.Layer) -> Iterator[tuple[Quantized, keras.Variable, np.ndarray]]:
    """Yields each wrapper, weight and shift that `note_shifts` has recorded.

    A weight minus its shift is the float weight that `optimize_weights` has replaced.
    """
    for wrapper in _with_kernels(model):
        for n, weight in enumerate(wrapper.float_weights()):
            if (shift := wrapper.records.get(f"{_SHIFT}{n}")) is not None:
                yield wrapper, weight, shift


def forget_shifts(model: keras.Layer) -> None:
    for wrapper in _with_kernels(model):
        for name in [name for name in wrapper.records if name.startswith(_SHIFT)]:
            del wrapper.records[name]


def _with_kernels(model: keras.Layer) -> list[Quantized]:
    return [w for w in layers_of(model, Quantized) if w.built and w.weight_quantizers]
