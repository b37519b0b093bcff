"""Expands a composite layer into a graph, by running its `call` on symbolic tensors."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import pickle
import random
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np

from keras_qdq._catalog import attention
from keras_qdq._catalog.cells import is_cell
from keras_qdq._catalog.inert import AddLoss
from keras_qdq._catalog.parts import CannotExpand, first_line
from keras_qdq._catalog.registry import row_of
from keras_qdq._internals import keras_api, tf_api
from keras_qdq._rewrite import batch_size, branches, graph
from keras_qdq._rewrite.graph import CallGraph, calls_behind, tensors_and_masks, tensors_in
from keras_qdq._rewrite.rehearsal import ReadDetector
from keras_qdq._rewrite.sizes import SizeTracer

# A layer with inputs of unknown size is traced at both sizes, to show that its graph does not
# depend on the size.
_TRIAL_SIZES = (64, 128)
_LIBRARIES = ("keras", "keras_qdq", "numpy", "optree", "tensorflow")


class ActsInTrainingOnly(CannotExpand):
    """The layer can't be expanded, but in inference it returns its input."""


@dataclasses.dataclass(frozen=True)
class Trace:
    graph: CallGraph
    placeholders: list[keras.KerasTensor]
    stand_for: list[keras.KerasTensor | keras.Variable]
    is_expansion: bool = False


def trace_function(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Trace:
    """Traces one of our expansion functions, all of which handle unknown sizes."""
    actual = tensors_and_masks(args, kwargs)
    placeholders, (args, kwargs) = _on_placeholders(args, kwargs, lambda shape: shape)
    outputs = function(*args, **kwargs)
    return Trace(CallGraph(calls_behind(outputs), outputs), placeholders, actual, is_expansion=True)


def trace_layer(layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> Trace:
    """Traces a layer's own `call`, in both training and inference mode.

    Raises:
        CannotExpand: If the graph might not do what the layer does.
    """
    if all(None not in x.shape[1:] for x in tensors_and_masks(args, kwargs)):
        # A stand-in batch size keeps every other size known.
        with contextlib.suppress(CannotExpand):
            return _trace_at(_TRIAL_SIZES[0], layer, args, kwargs, follows_sizes=True)
    try:
        return _trace_at(None, layer, args, kwargs, follows_sizes=True)
    except ActsInTrainingOnly:
        raise
    except CannotExpand:
        with contextlib.suppress(CannotExpand):
            return _trace_with_numbers(layer, args, kwargs)
        raise


def _trace_with_numbers(layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> Trace:
    """Traces with a number for each size and a value for each constant, as NumPy code needs."""
    actual = tensors_and_masks(args, kwargs)
    has_unknown_size = any(None in x.shape[1:] for x in actual)
    lasting = set(map(id, keras_api.sublayers(layer)))
    traces, keys = [], []
    for size in _TRIAL_SIZES if has_unknown_size else _TRIAL_SIZES[:1]:
        traces.append(trace := _trace_at(size, layer, args, kwargs, follows_sizes=False))
        keys.append(branches.fingerprints(trace.graph, trace.placeholders, lasting).keys())
    if keys[0] != keys[-1]:
        raise CannotExpand("it reads a size that is unknown; give the model's inputs a fixed shape")
    return traces[0]


def trace_initial_state(layer: keras.layers.RNN) -> Trace:
    """Traces the initial state for one sample. A learned state is symbolic, any other constant."""
    with _symbolic_weights(layer.cell) as weights:
        try:
            states = layer.get_initial_state(1)
        except Exception as error:  # A user's code may fail on symbolic tensors in any way.
            raise CannotExpand("its cell's initial state is not made with keras.ops") from error
    symbols, variables = [[pair[n] for pair in weights] for n in (0, 1)]
    return Trace(CallGraph(calls_behind(states), states), symbols, variables)


def _trace_at(
    size: int | None, layer: keras.Layer, args: Any, kwargs: Any, *, follows_sizes: bool
) -> Trace:
    """Traces a layer, with `size`, if given, in place of each free size.

    The batch size gets a separate stand-in.
    """

    def concrete(shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        if size is None:
            return shape
        return tuple(n or (size if axis else batch_size.STAND_IN) for axis, n in enumerate(shape))

    actual = tensors_and_masks(args, kwargs)
    placeholders, (args, kwargs) = _on_placeholders(args, kwargs, concrete)
    batches = [x for x in placeholders if x.shape[:1] == (batch_size.STAND_IN,)]
    batch, lasting = next(iter(batches), None), set(map(id, keras_api.sublayers(layer)))
    sizes = SizeTracer(placeholders[0], batch) if follows_sizes else None

    def run(**mode: bool) -> CallGraph:
        graph = _run(layer, args, {**kwargs, **mode}, sizes)
        return graph if batch is None else batch_size.generalize(graph, batch)

    with _symbolic_weights(layer) as weights:
        inputs = [*placeholders, *(symbol for symbol, _ in weights)]
        if "training" not in inspect.signature(layer.call).parameters:
            graph = run()
        else:
            inference = run(training=False)
            try:
                graph = branches.merge(inference, run(training=True), inputs, lasting)
            except CannotExpand as error:
                if inference.outputs is args[0]:
                    raise ActsInTrainingOnly from error
                raise
    return Trace(graph, inputs, [*actual, *(variable for _, variable in weights)])


def _run(
    layer: keras.Layer, args: Any, kwargs: dict[str, Any], sizes: SizeTracer | None
) -> CallGraph:
    generators = _generator_states(layer)
    with ReadDetector(collect_losses=True) as scope, tf_api.noting_stateful_ops() as stateful:
        try:
            outputs = _call(layer, args, kwargs, sizes) if sizes else layer.call(*args, **kwargs)
        except Exception as error:  # A user's code may fail on symbolic tensors in any way.
            raise CannotExpand(_describe(error)) from error
    has_drawn = generators != _generator_states(layer)
    if scope.read or scope.state_mapping or scope.losses or stateful or has_drawn:
        raise CannotExpand(
            "it draws random numbers, or reads or updates state outside of the graph"
        )
    results = [y for y in keras.tree.flatten(outputs) if y is not None or not sizes]
    if len(tensors_in(outputs)) != len(results) or not results:
        raise CannotExpand("it returns something that does not depend on its inputs")
    return CallGraph(calls_behind(outputs), outputs)


def _call(layer: keras.Layer, args: Any, kwargs: dict[str, Any], sizes: SizeTracer) -> Any:
    attend = functools.partial(attention.between_projections, layer)
    losses: list[Any] = []
    with (
        sizes.tracing(),
        keras_api.attending_by(layer, attend),
        mock.patch.dict(vars(layer), add_loss=losses.append),
    ):
        outputs = keras.tree.map_structure(sizes.as_symbol, layer.call(*args, **kwargs))
        losses = list(map(sizes.as_symbol, losses))
    if losses and not kwargs.get("training"):
        raise CannotExpand("it adds a loss, and not only in training")
    first = y = next(iter(tensors_in(outputs)), None)
    for loss in losses:
        y = AddLoss(autocast=False)(y, loss)
    return graph.substitute(outputs, lambda x: y if x is first else x)


def _describe(error: Exception) -> str:
    """Says why a trace failed, with the last line of user code that the error came through."""
    if isinstance(error, CannotExpand):
        return first_line(error).partition(": ")[2]
    frames = [
        f"{Path(frame.f_code.co_filename).name}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    where = f" in {frames[-1]}" if frames else ""
    if "KerasTensor cannot be used as input to a TensorFlow" in str(error):
        return f"it calls TensorFlow directly{where}, and not keras.ops"
    return f"its code does not run on symbolic tensors{where} ({first_line(error)})"


def _generator_states(layer: keras.Layer) -> bytes:
    """Returns the states of the Python and NumPy random generators that `layer` may use.

    A change shows that the layer drew a random number, which a trace would take for a constant.
    """
    kinds = (random.Random, np.random.Generator, np.random.RandomState)
    nearby = [*vars(layer).values(), *getattr(layer.call, "__globals__", {}).values()]
    generators = [x for x in nearby if type(x) in kinds]
    return pickle.dumps((random.getstate(), np.random.get_state(), generators))


class _WeightSymbol(keras.KerasTensor):
    def __getitem__(self, key: Any) -> keras.KerasTensor:
        # A variable takes `table[:length]`, and a symbolic tensor only `table[:length,]`.
        return super().__getitem__((key,) if isinstance(key, slice) else key)


@contextlib.contextmanager
def _symbolic_weights(
    layer: keras.Layer,
) -> Iterator[list[tuple[keras.KerasTensor, keras.Variable]]]:
    """Temporarily replaces the weights that `layer.call` can reach with symbolic tensors."""
    children = keras_api.sublayers(layer, recursive=False)
    # Keras finds the output shape of a composite child by running it, on its real weights.
    nested = collections.Counter(id(part) for c in children for part in keras_api.sublayers(c))
    leaves = [
        child
        for child in children
        if type(child).__module__.startswith("keras.") and row_of(child) and not nested[id(child)]
        if not (is_cell(child) and is_cell(layer))
    ]
    slots = [
        (vars(owner), name, value, _WeightSymbol(value.shape, _read_as(owner, value)))
        for owner in (layer, *leaves)
        for name, value in vars(owner).items()
        if isinstance(value, keras.Variable) and keras.backend.is_float_dtype(value.dtype)
    ]
    try:
        for attributes, name, _, symbol in slots:
            attributes[name] = symbol
        yield [(symbol, variable) for _, _, variable, symbol in slots]
    finally:
        for attributes, name, variable, _ in slots:
            attributes[name] = variable


def _read_as(layer: keras.Layer, variable: keras.Variable) -> str:
    return layer.compute_dtype if variable.dtype == layer.variable_dtype else variable.dtype


def _on_placeholders(
    args: Any, kwargs: dict[str, Any], shape_for: Callable[[Any], Any]
) -> tuple[list[keras.KerasTensor], Any]:
    """Returns a placeholder for each of `tensors_and_masks`, and the arguments that use them."""
    actual = tensors_and_masks(args, kwargs)
    by_id = {id(x): keras.KerasTensor(shape_for(x.shape), x.dtype) for x in actual}
    for x in actual:
        if (mask := by_id.get(id(keras_api.get_mask(x)))) is not None:
            keras_api.set_mask(by_id[id(x)], mask)
    return list(by_id.values()), graph.substitute((args, kwargs), lambda x: by_id[id(x)])
