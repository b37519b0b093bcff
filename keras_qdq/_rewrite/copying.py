"""Private copies of the source model's layers, so that training leaves the source alone."""

import inspect
import tempfile
from collections.abc import Hashable
from typing import Any

import keras

from keras_qdq._catalog.registry import row_of
from keras_qdq._internals import keras_api


class Copier:
    """Copies each layer once, and each weight once, so what was shared stays shared."""

    def __init__(self) -> None:
        self._layers: dict[Hashable, tuple[keras.Operation, keras.Operation]] = {}
        self._weights: dict[int, keras.Variable] = {}
        self.copies: list[keras.Operation] = []

    def call_copy(
        self, source: keras.Operation, args: Any, kwargs: Any, variant: Hashable, **changes: Any
    ) -> tuple[keras.Operation, Any]:
        """Calls the copy of `source` that belongs to `variant`. Returns it, and its outputs."""
        if isinstance(source, keras.Layer) and not source.variables and row_of(source) is None:
            return source, source(*args, **kwargs)  # It may hold code that no config can rebuild.
        key = (id(source), variant)
        if key in self._layers:
            copy = self._layers[key][1]
            return copy, copy(*args, **kwargs)
        is_layer = isinstance(source, keras.Layer)
        copy = _rebuild(source, changes) if is_layer else keras_api.copy_operation(source)
        outputs = copy(*args, **kwargs)
        if is_layer:
            self._fill(copy, source)
        self._layers[key] = source, copy  # Holding the source keeps its id from being reused.
        self.copies.append(copy)
        return copy, outputs

    def _fill(self, copy: keras.Layer, source: keras.Layer) -> None:
        if [w.shape for w in copy.weights] != [w.shape for w in source.weights]:
            raise ValueError(
                f"Layer {source.name!r} ({type(source).__name__}) has other weights when it is "
                "rebuilt from its config. Make its `get_config` return all constructor arguments."
            )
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


def _copy_other_state(copy: keras.Layer, source: keras.Layer) -> None:
    """What a layer knows beside its weights: a recurrent state, or an adapted vocabulary."""
    if isinstance(source, keras.layers.RNN) and source.stateful:
        for state, value in zip(
            *map(keras.tree.flatten, (copy.states, source.states)), strict=True
        ):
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
            copy = type(source).from_config({**source.get_config(), **changes})
    except Exception as error:
        raise ValueError(
            f"Layer {source.name!r} ({type(source).__name__}) can't be copied, because it can't be "
            "rebuilt from its config. Give it a `get_config` and `from_config` that work, as "
            f"saving it needs too. Keras said: {error}"
        ) from error
    # A function that went through a config has lost its globals.
    for part, original in zip(keras_api.with_sublayers(copy), parts, strict=False):
        if type(part) is type(original):
            functions = {k: v for k, v in vars(original).items() if _is_setting(k, v, original)}
            vars(part).update({k: v for k, v in functions.items() if k not in changes})
    return copy


def _is_setting(name: str, value: Any, layer: keras.Layer) -> bool:
    """Whether `value` is a function that `layer` was given, and not one bound to it."""
    if not inspect.isfunction(value) or hasattr(type(layer), name):
        return False
    return not any(isinstance(cell.cell_contents, keras.Layer) for cell in value.__closure__ or ())


def _custom_objects(parts: list[keras.Layer]) -> dict[str, Any]:
    """The user's classes and functions that the configs of `parts` refer to by name."""
    found = [value for part in parts for value in (part, *vars(part).values()) if callable(value)]
    named = [value if inspect.isfunction(value) else type(value) for value in found]
    return {x.__name__: x for x in named if not (x.__module__ or "").startswith("keras.")}
