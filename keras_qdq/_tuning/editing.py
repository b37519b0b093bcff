"""Finds the layers whose weights may be changed, and changes them whatever their layout."""

import collections
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_qdq._catalog.tables import TiedWeight
from keras_qdq._internals import keras_api
from keras_qdq.layers._block import QuantizedBlock
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._steps import Step


def editable_steps(model: keras.Layer) -> dict[Quantized, LinearStep]:
    """Returns the linear layers, except tables, whose weights no other layer reads."""
    return {
        wrapper: step
        for wrapper in sole_readers(model)
        if isinstance(step := wrapper.step(), LinearStep) and not step.view.is_table
    }


def scalable_steps(model: keras.Layer) -> dict[Quantized, Step]:
    """Returns the layers that `scale_outputs` accepts.

    For a layer that is not linear, the caller must test that the scaling has the intended effect.
    """
    return {w: step for w in sole_readers(model) if _can_scale(step := w.step())}


def sole_readers(model: keras.Layer) -> list[Quantized]:
    """Returns the wrappers whose weights no other layer reads."""
    wrappers = [w for w in layers_of(model, Quantized) if w.built]
    readers = collections.Counter(key for wrapper in wrappers for key in _weights_read(wrapper))
    return [w for w in wrappers if all(readers[key] == 1 for key in _weights_read(w))]


def _weights_read(wrapper: Quantized) -> Iterator[tuple[int, str]]:
    """Yields each weight's id and the part of it that is read, as a cell's gates share weights."""
    layer, weights = wrapper.layer, wrapper.float_weights()
    if isinstance(layer, TiedWeight):
        weights = [layer.variable]
    elif isinstance(wrapper, QuantizedBlock):
        pairs = zip(wrapper.inner, wrapper.inner_wrappers, strict=True)
        weights = [w for inner, own in pairs if inner.is_also_read for w in own.float_weights()]
    part = repr((getattr(layer, "columns", None), getattr(layer, "bias_row", None)))
    return ((id(weight), part) for weight in weights)


def set_kernel(step: LinearStep, kernel: Any) -> None:
    """Makes `step.view.kernel()` return `kernel`. LoRA factors stay as they are."""
    view, variable = step.view, step.view.kernel_variable()
    adapter = view.kernel() - view.arrange(keras.ops.convert_to_tensor(variable))
    variable.assign(view.put_back(kernel - adapter, variable))


def can_shift(step: LinearStep) -> bool:
    return not step.always_trains and (step.norm is not None or _bias_places(step) is not None)


def shift_product(step: LinearStep, shift: np.ndarray) -> None:
    """Adds a number to each channel of `x @ kernel`."""
    shift = shift * step.placement.input_gain
    if step.norm is not None:  # Training would do the same if it measured the mean again.
        step.norm.moving_mean.assign_sub(shift)
    else:
        _set_bias(step, np.asarray(step.view.bias()) + shift)


def _can_scale(step: Step) -> bool:
    if not isinstance(step, LinearStep):  # As in a norm, each weight needs one entry per channel.
        shapes = {tuple(variable.shape) for variable in _factor_variables(step)}
        return [len(shape) for shape in shapes] == [1]
    if step.norm is not None or not step.view.has_kernel():
        return _gamma(step) is not None
    return not step.view.is_table and (step.view.bias() is None or _bias_places(step) is not None)


def scale_outputs(step: Step, factors: np.ndarray) -> None:
    """Multiplies each output channel by its factor."""
    if variables := _factor_variables(step):
        for variable in variables:
            variable.assign(variable * factors.reshape(variable.shape))
    elif isinstance(step, LinearStep):
        set_kernel(step, step.view.kernel() * factors)
        if (bias := step.view.bias()) is not None:
            _set_bias(step, bias * factors)


def mix_outputs(step: LinearStep, matrix: np.ndarray) -> None:
    """Multiplies the kernel and the bias by a square matrix, along the output channels."""
    set_kernel(step, np.asarray(step.view.kernel()) @ matrix)
    if _bias_places(step) is not None:
        _set_bias(step, np.asarray(step.view.bias()) @ matrix)


def _factor_variables(step: Step) -> list[keras.Variable]:
    if not isinstance(step, LinearStep):
        return keras_api.learnable_weights(step.layer)
    if (gamma := _gamma(step)) is None:
        return []
    return [v for v in (gamma, (step.norm or step.layer).beta) if v is not None]


def _gamma(step: LinearStep) -> keras.Variable | None:
    return getattr(step.norm or step.layer, "gamma", None)


def _set_bias(step: LinearStep, bias: Any) -> None:
    values, places = np.array(step.layer.bias), _bias_places(step)
    assert places is not None
    values.put(places, bias)
    step.layer.bias.assign(values)


def _bias_places(step: LinearStep) -> np.ndarray | None:
    """Returns each channel's index in the bias variable, or None if a bias is missing or shared."""
    if step.view.bias() is None:
        return None
    variable = step.layer.bias
    numbers = np.arange(np.prod(variable.shape), dtype=variable.dtype).reshape(variable.shape)
    with keras_api.Substituting([(variable, numbers)]):
        places = np.asarray(step.view.bias(), int)
    return places if len(np.unique(places)) == step.channels else None
