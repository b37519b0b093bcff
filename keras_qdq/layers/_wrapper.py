"""Standing in for a layer or operation in all of Keras's protocols. Nothing here quantizes."""

import inspect
from typing import Any

import keras

from keras_qdq._catalog.tables import TiedWeight
from keras_qdq._internals import keras_api
from keras_qdq._saving import BaseLayer


class Wrapper(keras_api.DeeplyTrainable, BaseLayer):
    """Stands in for `layer`, and is built from the shapes of that layer's outputs.

    A call takes the arguments of `layer`, and the number of the call site as `site`.
    """

    def __init__(self, layer: keras.Operation, **kwargs: Any) -> None:
        # Weights are rounded at full precision, and cast to the layer's compute type afterwards.
        kwargs.update(dtype=getattr(layer, "variable_dtype", "float32"), autocast=False)
        super().__init__(**kwargs)
        keras_api.adopt_signature(self, layer, "training", "site")
        self.layer = layer
        self._output_shapes: Any = None

    def build_for_outputs(self, shapes: list[Any]) -> None:
        raise NotImplementedError

    def connect(self, site: int, args: Any, kwargs: dict[str, Any]) -> None:
        """Lets a subclass inspect each call on symbolic tensors."""

    @property
    def stateful(self) -> bool:
        return getattr(self.layer, "stateful", False)

    @property
    def reset_state(self) -> Any:
        """The recurrent layer's `reset_state`. A wrapper of any other layer lacks it."""
        return self.layer.reset_state

    reset_states = reset_state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = args or (kwargs.pop(next(iter(inspect.signature(self.layer.call).parameters))),)
        # Loading marks the wrapper as built, even if `build_from_config` could not build it.
        if self._output_shapes is None:
            self.built = False
        if isinstance(self.layer, TiedWeight) and not self.built:
            self.layer.tie(args[0])
        if not self.built:
            specs = keras.tree.map_structure(_as_spec, (args, _for_layer(kwargs)))
            with keras.name_scope(self.name, caller=self):
                outputs = self._layer_spec(*specs[0], **specs[1])
            self.build_with([x.shape for x in keras.tree.flatten(outputs)])
        if any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(args)):
            self.connect(kwargs.get("site", 0), args, _for_layer(kwargs))
        return super().__call__(*args, **kwargs)

    def _layer_spec(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.layer, keras.Layer) and not self.layer.built:
            with keras_api.forgetting_calls([self.layer]):
                return self.layer(*args, **kwargs)
        return self.layer.compute_output_spec(*args, **kwargs)

    def build_with(self, output_shapes: list[Any]) -> None:
        self._output_shapes = tuple(tuple(shape) for shape in output_shapes)
        self.build(None)

    def build(self, input_shape: Any) -> None:
        if self.built:
            return
        if self._output_shapes is None:
            if not self.layer.built:
                self.layer.build(input_shape)
            self._output_shapes = (tuple(self.layer.compute_output_shape(input_shape)),)
        self.build_for_outputs(list(self._output_shapes))

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return self.layer.compute_output_spec(inputs, *args, **_for_layer(kwargs))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if getattr(self.layer, "supports_masking", False):
            return self.layer.compute_mask(inputs, previous_mask)
        return None

    def get_build_config(self) -> dict[str, Any] | None:
        # A tied weight can be found only once the wrapper is called in its graph.
        if not self.built or isinstance(self.layer, TiedWeight):
            return None
        return {"output_shapes": [list(shape) for shape in self._output_shapes]}

    def build_from_config(self, config: dict[str, Any]) -> None:
        if getattr(self.layer, "built", True):
            self.build_with(config["output_shapes"])


def _for_layer(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in ("site", "training")}


def _as_spec(value: Any) -> Any:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return keras.KerasTensor(tuple(value.shape), value.dtype)
    return value
