"""A model's probability tail: from a softmax or sigmoid to an output, with no weights between.

A device rounds probabilities to multiples of 1/256, so most of them become 0, and a loss that takes
their logarithm is infinite or flat. Losses therefore get this part of the model unrounded.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_qdq._catalog.rows import Range, is_float
from keras_qdq._internals import keras_api
from keras_qdq._internals.keras_api import Call
from keras_qdq._internals.tf_api import without_autograph
from keras_qdq.layers import _enclosing
from keras_qdq.layers._control import effective_row, layers_of, stateful_layers
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._hook import PLAIN, UNROUNDED, DeviceHook, OperationStep, Pending, using_hook
from keras_qdq.layers._quantized import Quantized


class OperationRecorder(DeviceHook):
    """Records the arguments of each `OperationStep`, keyed by its link."""

    def __init__(self) -> None:
        self.arguments: dict[Any, Any] = {}

    def operation(self, step: OperationStep, args: Any, kwargs: Any, training: bool) -> Any:
        self.arguments[step.link] = args, kwargs
        return super().operation(step, args, kwargs, training)


class ProbabilityTail:
    """Finds the tail, and tells its quantizers not to round in training."""

    def __init__(self, model: keras.Model) -> None:
        self._outputs = model.outputs
        self._calls = _tail_calls(model)
        for call in self._calls:
            step = _last_step(call)
            for layer in step.outputs if step else [call.operation]:
                if isinstance(layer, FakeQuant):
                    layer.feeds_loss = True

    @without_autograph
    def unrounded(self, outputs: Any, arguments: dict[Any, Any]) -> Any:
        """Returns the outputs of an inference pass, with the tail run again and not rounded."""
        exact: dict[int, Any] = {}
        for call in self._calls:
            results = keras.tree.flatten(_run_again(call, arguments, exact))
            exact.update(zip(map(id, call.outputs), results, strict=False))
        flat = keras.tree.flatten(outputs)
        for n, symbol in enumerate(self._outputs):
            if (y := exact.get(id(symbol))) is not None:
                keras_api.set_mask(y, keras_api.get_mask(flat[n]))
                flat[n] = y
        return keras.tree.pack_sequence_as(outputs, flat)


def _unround_for_loss(model: keras.Model) -> None:
    """Makes the loss read unrounded probabilities, in a model built by hand or around ours.

    We can't override such a model's `test_step`, so this replaces its `compute_loss`.
    """
    if hasattr(model, "probability_tail") or "compute_loss" in vars(model):
        return
    if graph := keras_api.graph_of(model):
        ProbabilityTail(graph)
    if any(quantizer.feeds_loss for quantizer in layers_of(model, FakeQuant)):
        inherited = model.compute_loss
        loss = functools.wraps(inherited)(functools.partial(_loss_on_unrounded, model, inherited))
        keras_api.set_untracked(model, compute_loss=loss)


_enclosing.on_new_model.append(_unround_for_loss)


@without_autograph
def _loss_on_unrounded(
    model: keras.Model,
    inherited: Callable[..., Any],
    x: Any = None,
    y: Any = None,
    y_pred: Any = None,
    sample_weight: Any = None,
    **mode: bool,
) -> Any:
    """Runs the model once more in `evaluate`, unless the loss reads the logits anyway."""
    names = [getattr(loss, "name", str(loss)) for loss in keras.tree.flatten(model.loss)]
    reads_logits = all("crossentropy" in name and "focal" not in name for name in names)
    reads_logits &= all(map(keras_api.has_logits, keras.tree.flatten(y_pred)))
    if not (x is None or mode.get("training") or reads_logits or stateful_layers(model)):
        with using_hook(_UnroundedTail()), keras_api.Substituting():
            y_pred = model(x, training=False)
    return inherited(x, y, y_pred, sample_weight, **mode)


class _UnroundedTail(DeviceHook):
    def run(self, step: Any, args: Any, kwargs: Any, training: bool) -> Any:
        if not any(quantizer.feeds_loss for quantizer in step.outputs):
            return super().run(step, args, kwargs, training)
        return UNROUNDED.run(step, args, kwargs, training)

    def activation(self, quantizer: Any, x: Pending, training: bool) -> Any:
        return x.value() if quantizer.feeds_loss else super().activation(quantizer, x, training)


def _tail_calls(model: keras.Model) -> list[Call]:
    probable: set[int] = set()
    constant: set[int] = set()
    candidates = []
    for call in keras_api.calls_of(model):
        row = effective_row(call.operation)
        operands = {id(x) for x in call.inputs if is_float(x)} - constant
        if row.range is Range.WEIGHT:
            constant.update(map(id, call.outputs))
        elif row.range is Range.UNIT or (
            operands & probable
            and (row.inherits_range or operands <= probable)
            and not _has_weights(call.operation)
        ):
            probable.update(map(id, call.outputs))
            candidates.append(call)
    wanted, tail = set(map(id, model.outputs)), []
    for call in reversed(candidates):
        if wanted.intersection(map(id, call.outputs)):
            tail.append(call)
            if effective_row(call.operation).range is not Range.UNIT:
                wanted.update(map(id, call.inputs))
    return tail[::-1]


def _has_weights(layer: keras.Operation) -> bool:
    return isinstance(layer, Quantized) and bool(layer.float_weights() or layer.plan.row.view)


def _run_again(call: Call, arguments: dict[Any, Any], exact: dict[int, Any]) -> Any:
    """Returns the call's unrounded outputs, or None if some argument is not available."""

    def best(symbol: Any, rounded: Any) -> Any:
        return rounded if exact.get(id(symbol)) is None else exact[id(symbol)]

    if effective_row(call.operation).is_inert:
        return exact.get(id(call.inputs[0]))
    if step := _last_step(call):
        args, kwargs = arguments[step.link]
        if step.layer is call.operation.layer:
            pairs = zip(*map(keras.tree.flatten, (call.args, args)), strict=True)
            args = keras.tree.pack_sequence_as(args, [best(*pair) for pair in pairs])
        outputs, clamp = PLAIN.operation(step, args, kwargs, training=True), step.plan.clamp
        return keras.tree.map_structure(lambda y: Pending(y, clamp=clamp).value(), outputs)
    if any(exact.get(id(x)) is None for x in call.inputs):
        return None
    args, kwargs = keras.tree.map_structure(lambda x: best(x, x), (call.args, call.kwargs))
    return call.operation(*args, **kwargs)


def _last_step(call: Call) -> Any:
    """Returns the layer call that makes a wrapper's output, or None for an unwrapped layer."""
    layer, site = call.operation, call.kwargs.get("site", 0)
    return layer.last_stage().step(site) if isinstance(layer, Quantized) else None
