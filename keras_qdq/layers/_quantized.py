"""The wrapper that quantizes one layer or operation."""

import contextvars
import dataclasses
import inspect
import itertools
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._internals import keras_api
from keras_qdq._schemes import Scheme, get_scheme, scheme_from_config, stored_activations
from keras_qdq.layers import _kernels, _linear, _links, _primitives, _table
from keras_qdq.layers._base import BaseLayer, serializable, split_store
from keras_qdq.layers._fake_quant import NO_CLAMP, Clamp, FakeQuant, epilogue
from keras_qdq.layers._folding import FoldedLinear
from keras_qdq.layers._placement import Placement
from keras_qdq.layers._probe import current_probe
from keras_qdq.layers._table import Range, Row
from keras_qdq.layers._weight_quantizer import WeightQuantizer

# While it is set, wrappers leave their arguments here, by wrapper and site.
arguments_seen: contextvars.ContextVar[dict[Any, Any] | None] = contextvars.ContextVar(
    "arguments_seen", default=None
)


@serializable
class Quantized(BaseLayer, _links.Linked):
    """Runs a layer with fake-quantized weights, and fake-quantizes its output.

    The input is left as it comes, so start a model with a `FakeQuant`. In a Functional or
    Sequential model the wrapper finds the quantizer of its input, and rounds the bias as the
    device will. `layer` keeps its float weights, and they are the ones that train.

    Args:
        layer: Any layer.
        scheme: A `Scheme`, or the name of one.

    Example:

    >>> model = keras.Sequential([
    ...     keras.Input((16,)),
    ...     FakeQuant(),
    ...     Quantized(keras.layers.Dense(32, activation="relu")),
    ...     Quantized(keras.layers.Dense(4), "w4a8"),
    ... ])
    """

    def __init__(self, layer: keras.Layer, scheme: Scheme | str = "int8", **kwargs: Any) -> None:
        if not isinstance(layer, keras.Operation):
            raise TypeError(
                "`layer` must be a Keras 3 layer instance, as in Quantized(keras.layers.Dense(8)). "
                f"Received: layer={layer!r}"
            )
        if isinstance(layer, Quantized | FakeQuant):
            raise ValueError(f"Layer {layer.name!r} is already quantized. Wrap a float layer.")
        # Only `quantize_model` and `from_config` pass these.
        placement = kwargs.pop("placement", Placement())
        batch_norm = kwargs.pop("batch_norm", None)
        ties = tuple(kwargs.pop("ties", ()))
        # Weights are rounded at full precision, and cast to the layer's compute type afterwards.
        kwargs.update(dtype=getattr(layer, "variable_dtype", "float32"), autocast=False)
        trainable = kwargs.pop("trainable", True)
        super().__init__(**kwargs)
        keras_api.adopt_signature(self, layer, "training", "site")
        self.layer = layer
        self.batch_norm = batch_norm
        self.scheme = get_scheme(scheme)
        self.placement = placement
        self.links = _links.Links()
        self._ties = ties
        self._output_shapes: Any = None
        if not trainable:
            self.trainable = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainable":
            keras_api.set_trainable(self, value)
        else:
            super().__setattr__(name, value)

    @property
    def stateful(self) -> bool:
        return getattr(self.layer, "stateful", False)

    @property
    def reset_state(self) -> Any:
        """That of a recurrent layer. A wrapper of any other layer has no such attribute."""
        return self.layer.reset_state

    reset_states = reset_state

    # Structure

    def row(self) -> Row:
        if self.placement.is_identity:
            return _table.UNTOUCHED
        return _table.row_of(self.layer) or Row()

    def linear(self) -> FoldedLinear | None:
        view = self.row().linear
        return None if view is None else FoldedLinear(self, view(self.layer))

    def last_stage(self) -> "Quantized":
        """The wrapper that makes the output: this one, or that of the layer's activation."""
        return self.activation or self

    def float_weights(self) -> list[keras.Variable]:
        """The weights that the float model has too."""
        return [w for part in (self.layer, self.batch_norm) for w in getattr(part, "weights", [])]

    def norm(self) -> Any:
        """The batch norm that this wrapper applies, if any."""
        return self.layer if self.row().linear is _linear.BatchNorm else self.batch_norm

    def clamp(self) -> Clamp:
        """The ReLU that runs in the same pass as the output quantizer."""
        own = _table.function_row(self.layer.activation) if self._has_activation() else self.row()
        return self.placement.clamp() or (own and own.clamp) or NO_CLAMP

    def normalizes_by_batch(self) -> bool:
        """Whether its batch norm, if called in training, uses the batch's statistics."""
        norm = self.norm()
        with tf.init_scope():
            return norm is not None and norm.trainable and bool(self.statistics_live.numpy())

    def _has_activation(self) -> bool:
        return self.row().linear is not None and hasattr(self.layer, "activation")

    def source_path(self) -> str:
        """The name by which users know this layer."""
        return self.placement.path or self.name

    def quantizers_at(self, site: int) -> list[FakeQuant]:
        """The output quantizers for one of the places where a shared layer is called."""
        count = len(self.output_quantizers) // self.placement.sites
        return list(self.output_quantizers)[site * count : (site + 1) * count]

    def output_source(self, site: int, index: int) -> _links.Source | None:
        if self.activation is not None:
            return self.activation.output_source(site, index)
        if self.output_quantizers:
            return _links.Source(self.quantizers_at(site)[index])
        if self.row().range is Range.WEIGHT and stored_activations(self.scheme):
            return _links.Source(self.weight_quantizers[0], lambda: self.rounded_weights()[0][1])
        return self.links.inputs.get(site) if self.row().range in _links.INHERITED else None

    def input_scale(self, site: int) -> tf.Tensor | None:
        """The scale of the input's grid, if it has one that is known. It is 0 while disabled."""
        source, probe = self.links.inputs.get(site), current_probe()
        if not self.output_quantizers or (probe and not probe.rounds):
            return None
        if source is None and site in self.links.saved_scales:
            return (
                tf.convert_to_tensor(self.output_quantizers[0].enabled)
                * self.links.saved_scales[site]
            )
        return source and source.scale()

    def rounded_weights(self) -> list[tuple[WeightQuantizer, tf.Tensor]]:
        """Each weight quantizer, with the tensor that it rounds."""
        if linear := self.linear():
            return [(quantizer, linear.kernel_to_round()) for quantizer in self.weight_quantizers]
        pairs = zip(self.weight_quantizers, _kernels.kernels_of(self.layer), strict=False)
        return [(quantizer, kernel.value()) for quantizer, kernel in pairs]

    def fit_weight_ranges(self) -> None:
        """Starts each learned weight range afresh from the weights as they are."""
        if any(quantizer.learn_range for quantizer in self.weight_quantizers):
            for quantizer, weight in self.rounded_weights():
                quantizer.fit_range(weight)

    # Building

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = args or (kwargs.pop(next(iter(inspect.signature(self.layer.call).parameters))),)
        if self._output_shapes is None:  # Loading marks it as built, even if it could not be.
            self.built = False
        if isinstance(self.layer, _primitives.TiedWeight) and not self.built:
            self.layer.tie(args[0])
        if not self.built:
            specs = keras.tree.map_structure(_as_spec, (args, _for_layer(kwargs)))
            with keras.name_scope(self.name, caller=self):
                outputs = self._layer_spec(*specs[0], **specs[1])
            self._build_for([x.shape for x in keras.tree.flatten(outputs)])
        if any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(args)):
            _links.connect(self, kwargs.get("site", 0), args, _for_layer(kwargs))
        return super().__call__(*args, **kwargs)

    def _layer_spec(self, *args: Any, **kwargs: Any) -> Any:
        if _table.is_layer(self.layer) and not self.layer.built:
            with keras_api.forgetting_calls([self.layer]):
                return self.layer(*args, **kwargs)
        return self.layer.compute_output_spec(*args, **kwargs)

    def _build_for(self, output_shapes: list[Any]) -> None:
        self._output_shapes = tuple(tuple(shape) for shape in output_shapes)
        self.build(None)

    def build(self, input_shape: Any) -> None:
        if self.built:
            return
        if self._output_shapes is None:
            if not self.layer.built:
                self.layer.build(input_shape)
            self._output_shapes = (tuple(self.layer.compute_output_shape(input_shape)),)
        self.tie_weights(keras_api.objects_being_loaded())
        row, linear = self.row(), self.linear()
        if linear is not None:
            self.activity_regularizer = self.layer.activity_regularizer
            kernel, shape = linear.view.kernel(), self._output_shapes[0]
            self.channels = (
                shape[linear.view.channel_axis(len(shape))] if kernel is None else kernel.shape[-1]
            )
            kernels: list[Any] = [] if kernel is None else [(kernel, -1)]
        else:
            kernels = [(k.variable, k.axis) for k in _kernels.kernels_of(self.layer)]
        self.weight_quantizers = self._make_weight_quantizers(row, kernels)
        self.output_quantizers = self._make_output_quantizers(row)
        for quantizer in (*self.weight_quantizers, *self.output_quantizers):
            setattr(self, quantizer.name, quantizer)  # tf.train.Checkpoint skips lists of layers.
        self.activation = self._make_activation()
        if self.norm() is not None:
            self.statistics_live = self.add_state("statistics_live", 1)

    def tie_weights(self, known: dict[Any, Any]) -> None:
        """Shares again the weights that were shared when the config was taken."""
        holders = [self, *keras_api.sublayers(self)]
        for index, tie in zip(self.placement.tied, self._ties, strict=False):
            weight = self.float_weights()[index]
            if (first := known.setdefault(("tie", tie), weight)) is not weight:
                for holder in holders:
                    keras_api.replace_weight(holder, weight, first)

    def _make_weight_quantizers(self, row: Row, kernels: list[Any]) -> list[WeightQuantizer]:
        spec, stored = self.scheme.weights, stored_activations(self.scheme)
        if row.range is Range.WEIGHT and stored:  # Its values flow on as activations.
            is_operand = isinstance(self.layer, _primitives.Weight | _primitives.TiedWeight)
            spec = dataclasses.replace(stored, learn_range=False) if is_operand else spec
            spec = spec and dataclasses.replace(spec, per_channel=False)
        if spec is None:
            return []
        return [
            WeightQuantizer(
                spec,
                tuple(kernel.shape),
                axis,
                trainable=self.trainable and self.layer.trainable,
                name=f"weight_quantizer_{n}",
            )
            for n, (kernel, axis) in enumerate(kernels)
        ]

    def _make_output_quantizers(self, row: Row) -> list[FakeQuant]:
        spec = stored_activations(self.scheme)
        if spec is None or not self.placement.rounds_output or row.range is Range.UNTOUCHED:
            return []
        if row.range is Range.WEIGHT and any(
            _links.fits(quantizer, spec) for quantizer in self.weight_quantizers
        ):
            return []
        shapes = [(self.channels,)] if row.linear else self._output_shapes
        quantizers = []
        for n, shape in enumerate(list(shapes) * self.placement.sites):
            quantizer = _links.output_quantizer(spec, row.range, f"output_quantizer_{n}")
            quantizer.build(shape)
            if not self.trainable:
                quantizer.trainable = False
            quantizers.append(quantizer)
        return quantizers

    def _make_activation(self) -> "Quantized | None":
        """A second stage for an activation that is more than a clamp."""
        if not self._has_activation():
            return None
        row = _table.function_row(self.layer.activation)
        if row is _table.UNTOUCHED or (row is not None and row.clamp):
            return None
        function = keras.layers.Activation(self.layer.activation, dtype=self.layer.dtype_policy)
        placement = Placement(path=self.source_path(), sites=self.placement.sites)
        stage = Quantized(
            function, self.scheme, placement=placement, trainable=self.trainable, name="activation"
        )
        stage.build(self._output_shapes[0])
        stage.links.inputs.update(enumerate(map(_links.Source, self.output_quantizers)))
        return stage

    # Running

    def call(
        self, inputs: Any, *args: Any, training: bool | None = None, site: int = 0, **kwargs: Any
    ) -> Any:
        pinned = self.placement.training
        layer_training = training if pinned is None else pinned
        if linear := self.linear():
            x = linear.prepare(inputs, kwargs.get("mask", keras_api.get_mask(inputs)))
            y = self._call_linear(linear, x, site, training, bool(layer_training))
            return y if self.activation is None else self.activation(y, site=site)
        if _table.is_layer(self.layer) and layer_training is not None:
            kwargs["training"] = layer_training
        if (seen := arguments_seen.get()) is not None:
            seen[self, site] = (inputs, *args), kwargs
        probe = current_probe()
        with keras_api.keeping_training_flag():
            if probe is None:
                outputs = self.operate(site, inputs, *args, in_training=training, **kwargs)
            else:
                outputs = probe.operation(self, site, inputs, *args, **kwargs)
        flat = keras.tree.flatten(outputs)
        quantizers: list[Any] = [*self.quantizers_at(site)] or [None] * len(flat)
        rounded = [self._round(q, y, training) for q, y in zip(quantizers, flat, strict=True)]
        return keras.tree.pack_sequence_as(outputs, rounded)

    def _call_linear(
        self,
        linear: FoldedLinear,
        x: tf.Tensor,
        site: int,
        training: bool | None,
        live_statistics: bool,
    ) -> tf.Tensor:
        if probe := current_probe():
            z, affine, clamp = probe.linear(linear, x, site), None, NO_CLAMP
        else:
            (z, affine), clamp = linear.product(x, site, training, live_statistics), self.clamp()
        if not self.output_quantizers:
            return linear.view.restore(epilogue(z, clamp, affine))
        return linear.view.restore(self.output_quantizers[site].apply(z, training, clamp, affine))

    def operate(self, site: int, *args: Any, in_training: bool | None = None, **kwargs: Any) -> Any:
        """Calls the wrapped layer with rounded weights, and leaves the result unrounded."""
        row = self.row()
        if row.clamp:  # The output quantizer applies it.
            return args[0]
        outputs = self._with_rounded_weights(in_training, self._off_poles(site, args), kwargs)
        if row.breaks_ties and not in_training and self.input_scale(site) is not None:
            return _break_ties(outputs, self.quantizers_at(site)[0])
        return outputs

    def _off_poles(self, site: int, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Keeps a value that was rounded to 0 from giving an infinite result or gradient."""
        row, probe = self.row(), current_probe()
        if row.function == "sqrt":
            return (tf.where(tf.equal(args[0], 0), tf.stop_gradient(args[0]), args[0]),)
        sources = dict(
            zip(self.placement.divisors, self.links.divisors.get(site, ()), strict=False)
        )
        sources = {0: self.links.inputs.get(site)} if row.has_pole else sources
        if not sources or (probe and not probe.rounds):
            return args
        numbers = itertools.count()

        def guard(x: Any) -> Any:
            source = sources.get(next(numbers)) if isinstance(x, tf.Tensor) else None
            return x if source is None else _carry(x, source.off_zero(x))

        return keras.tree.map_structure(guard, args)

    def _with_rounded_weights(self, training: bool | None, args: Any, kwargs: Any) -> Any:
        if not self.weight_quantizers:
            return self.layer(*args, **kwargs)
        probe = current_probe()
        rounded = [
            quantizer.apply(weight, training).y
            if probe is None
            else probe.weight(quantizer, weight)
            for quantizer, weight in self.rounded_weights()
        ]
        return _kernels.call_with_kernels(self.layer, rounded, args, kwargs)

    def _round(self, quantizer: FakeQuant | None, y: Any, training: bool | None) -> Any:
        if not _table.is_float(y):
            return y
        if quantizer is None:
            return _carry(y, epilogue(y, self.clamp()))
        return _carry(y, quantizer.apply(y, training, self.clamp()))

    # Keras's protocols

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
        if not self.built or isinstance(self.layer, _primitives.TiedWeight):
            return None
        return {"output_shapes": [list(shape) for shape in self._output_shapes]}

    def build_from_config(self, config: dict[str, Any]) -> None:
        # A layer may leave its sublayers to its first call, which a flat model is about to make.
        inner = keras_api.sublayers(self.layer) if self.placement.path else []
        if all(getattr(part, "built", True) for part in (self.layer, *inner)):
            self._build_for(config["output_shapes"])

    def save_own_variables(self, store: Any) -> None:
        """Adds the inputs' scales, since a cut of the model may leave out their quantizers."""
        super().save_own_variables(store)
        for site in range(self.placement.sites) if self.built and self.linear() else ():
            if (scale := self.input_scale(site)) is not None:
                store[f"input_scale_{site}"] = scale.numpy()

    def load_own_variables(self, store: Any) -> None:
        numbered, extras = split_store(store)
        super().load_own_variables(numbered)
        self.links.saved_scales = {int(key.rpartition("_")[2]): extras[key] for key in extras}

    def get_config(self) -> dict[str, Any]:
        serialize = keras.saving.serialize_keras_object
        ties = [id(self.float_weights()[index]) for index in self.placement.tied]
        return {
            **super().get_config(),
            "layer": serialize(self.layer),
            "batch_norm": serialize(self.batch_norm),
            "scheme": dataclasses.asdict(self.scheme),
            "placement": dataclasses.asdict(self.placement),
            **({"ties": ties} if ties else {}),
        }

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        deserialize = keras.saving.deserialize_keras_object
        return {
            **config,
            "layer": deserialize(config["layer"]),
            "batch_norm": deserialize(config["batch_norm"]),
            "scheme": scheme_from_config(config["scheme"]),
            "placement": Placement(**config["placement"]),
        }


def _for_layer(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in ("site", "training")}


def _as_spec(value: Any) -> Any:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return keras.KerasTensor(tuple(value.shape), value.dtype)
    return value


def _carry(source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Gives `target` what Keras has attached to `source`."""
    keras_api.carry_logits(source, target)
    if (mask := keras_api.get_mask(source)) is not None:
        keras_api.set_mask(target, mask)
    return target


def _break_ties(mean: tf.Tensor, quantizer: FakeQuant) -> tf.Tensor:
    """Nudges a mean that lies between two grid points the way LiteRT does: from integer 0."""
    scale, zero_point = (tf.cast(value, mean.dtype) for value in quantizer.grid_in_use())
    nudge = 2.0**-10 if quantizer.num_bits <= 8 else 2.0**-6  # Above float32's own error.
    return mean + tf.sign(mean + zero_point * scale) * (scale * nudge)
