"""Private copies of the source model's layers, so that training leaves the source alone."""

import inspect
import tempfile
from collections.abc import Hashable
from typing import Any

import keras

from keras_qdq._catalog.parts import first_line, starting_from
from keras_qdq._catalog.registry import is_custom, row_of
from keras_qdq._internals import keras_api
from keras_qdq._internals.model_copies import clone_of, clone_with_reach
from keras_qdq._rewrite.rehearsal import rehearse


class CannotRebuild(Exception):
    """Rebuilding a layer from its config does not give the same layer."""


class Copier:
    """Copies each layer and each weight once, so that shared layers and weights stay shared."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes
        self._layers: dict[Hashable, tuple[keras.Operation, keras.Operation]] = {}
        self._weights: dict[int, keras.Variable] = {}
        self.copies: list[keras.Operation] = []

    def call_copy(
        self, source: keras.Operation, args: Any, kwargs: Any, variant: Hashable, **changes: Any
    ) -> tuple[keras.Operation, Any]:
        """Calls the copy of `source` for this `variant`. Returns the copy and its outputs."""
        key = (id(source), variant)
        if key in self._layers:
            copy = self._layers[key][1]
            return copy, copy(*args, **kwargs)
        if is_custom(source) and (reached := _foreign_variables(source, args, kwargs)):
            copy = self._clone_with_reach(source, reached, args, kwargs)
            outputs = copy(*args, **kwargs)
            self._fill(copy, source)
        elif isinstance(source, keras.Layer) and not source.variables and row_of(source) is None:
            # The layer may hold code that no config can rebuild.
            return source, source(*args, **kwargs)
        elif isinstance(source, keras.Layer):
            copy, outputs = self._call_new_layer(source, args, kwargs, changes)
            self._fill(copy, source)
        else:
            outputs = (copy := keras_api.copy_operation(source))(*args, **kwargs)
        self._layers[key] = source, copy  # Holding the source keeps its id from being reused.
        self.copies.append(copy)
        return copy, outputs

    def _clone_with_reach(
        self, source: keras.Layer, reached: list[keras.Variable], args: Any, kwargs: Any
    ) -> keras.Layer:
        for original in (variable for variable in reached if id(variable) not in self._weights):
            own = keras.Variable(original.numpy(), dtype=original.dtype, name=original.name)
            self.copy_weight([], own, original)
        copy = clone_with_reach(source, [(v, self._weights[id(v)]) for v in reached])
        left = set(map(id, _foreign_variables(copy, args, kwargs)))
        if shared := [variable.path for variable in reached if id(variable) in left]:
            raise ValueError(
                f"Layer {source.name!r} uses the weight {shared[0]!r} of a layer that it does not "
                "hold, so the quantized model would share that weight with its source. Make that "
                "layer an attribute of a `keras.Layer`, or call it in the model directly."
            )
        return copy

    def _call_new_layer(
        self, source: keras.Layer, args: Any, kwargs: Any, changes: dict[str, Any]
    ) -> tuple[keras.Layer, Any]:
        try:
            with starting_from(copy := _rebuild(source, changes), source.weights):
                outputs = copy(*args, **kwargs)
            if [w.shape for w in copy.weights] != [w.shape for w in source.weights]:
                raise CannotRebuild("the rebuilt layer has different weight shapes")
        except CannotRebuild as error:
            self._notes.append(f"{source.name}: {_what_saving_loses(source, error)}")
            copy = clone_of(source)
            vars(copy).update({name: keras.activations.get(own) for name, own in changes.items()})
            outputs = copy(*args, **kwargs)
        return copy, outputs

    def _fill(self, copy: keras.Layer, source: keras.Layer) -> None:
        parts = keras_api.with_sublayers(copy)
        for part, original in zip(parts, keras_api.with_sublayers(source), strict=False):
            keras_api.set_trainable(part, original.trainable)
            _copy_other_state(part, original)
        for weight, original in zip(copy.weights, source.weights, strict=True):
            self.copy_weight(parts, weight, original)
        for part in parts:
            if isinstance(part, keras.layers.Normalization):
                part.finalize_state()

    def copies_of(self, originals: list[keras.Variable]) -> list[keras.Variable | None]:
        return [self._weights.get(id(original)) for original in originals]

    def copy_weight(
        self, holders: list[keras.Layer], weight: keras.Variable, original: keras.Variable
    ) -> None:
        """Makes `weight` the copy of `original`, or replaces it by the copy that exists."""
        if (existing := self._weights.setdefault(id(original), weight)) is not weight:
            for holder in holders:
                keras_api.replace_weight(holder, weight, existing)
            return
        weight.assign(original.value)
        weight.trainable = original.trainable
        weight.regularizer, weight.constraint = original.regularizer, original.constraint


def _foreign_variables(layer: keras.Layer, args: Any, kwargs: Any) -> list[keras.Variable]:
    """Returns the weights of other layers that `layer` reads through a closure or a global."""
    run, own = rehearse(layer, args, kwargs), set(map(id, layer.variables))
    read = [v for v in run.variables if v.name != "seed_generator_state"] if run else []
    return [variable for variable in read if id(variable) not in own]


def _what_saving_loses(layer: keras.Layer, error: CannotRebuild) -> str:
    if error.__cause__ is None and any(map(keras_api.lora_weights, keras_api.sublayers(layer))):
        return "its config does not record LoRA, so a .keras file loads with the factors merged in."
    return (
        f"a .keras file will not load, as this {type(layer).__name__} can't be rebuilt from its "
        f"config ({error}). Fix its `get_config`, or use `save_weights`."
    )


def _copy_other_state(copy: keras.Layer, source: keras.Layer) -> None:
    """Copies the state that is not in weights: a recurrent state, or an adapted vocabulary."""
    if isinstance(source, keras.layers.RNN) and source.stateful:
        ours, theirs = keras.tree.flatten(copy.states), keras.tree.flatten(source.states)
        for state, value in zip(ours, theirs, strict=True):
            state.assign(value)
    if hasattr(source, "save_assets") and not source.weights:
        store: dict[str, Any] = {}
        source.save_own_variables(store)
        copy.load_own_variables(store)
        with tempfile.TemporaryDirectory() as folder:
            source.save_assets(folder)
            copy.load_assets(folder)


def _rebuild(source: keras.Layer, changes: dict[str, Any]) -> keras.Layer:
    parts = keras_api.with_sublayers(source)
    try:
        with keras.saving.custom_object_scope(_custom_objects(parts)), keras_api.trusting_configs():
            copy = type(source).from_config({**_config_of(source), **changes})
    except Exception as error:
        raise CannotRebuild(first_line(error)) from error
    # A function that went through a config has lost its globals, so restore the original.
    for part, original in zip(keras_api.with_sublayers(copy), parts, strict=False):
        if type(part) is type(original):
            functions = {k: v for k, v in vars(original).items() if _is_setting(k, v, original)}
            vars(part).update({k: v for k, v in functions.items() if k not in changes})
    return copy


def _config_of(layer: keras.Layer) -> dict[str, Any]:
    """Returns the layer's config.

    Keras has no config for a layer that lacks a `get_config` and was given a dtype policy, so this
    function makes one.
    """
    try:
        return dict(layer.get_config())
    except NotImplementedError:
        if list(inspect.signature(type(layer).__init__).parameters) != ["self", "kwargs"]:
            raise
        return {"name": layer.name, "trainable": layer.trainable, "dtype": layer.dtype_policy.name}


def _is_setting(name: str, value: Any, layer: keras.Layer) -> bool:
    """Whether `value` is a function that `layer` was given, and not one bound to it."""
    if not inspect.isfunction(value) or hasattr(type(layer), name):
        return False
    return not any(isinstance(cell.cell_contents, keras.Layer) for cell in value.__closure__ or ())


def _custom_objects(parts: list[keras.Layer]) -> dict[str, Any]:
    """Returns the user's classes and functions that the configs of `parts` refer to by name."""
    found = [value for part in parts for value in (part, *vars(part).values()) if callable(value)]
    named = [value if inspect.isfunction(value) else type(value) for value in found]
    return {x.__name__: x for x in named if not (x.__module__ or "").startswith("keras.")}
