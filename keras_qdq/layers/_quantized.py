"""The wrapper that quantizes one layer or operation."""

import dataclasses
import functools
import inspect
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog.rows import Range, is_float
from keras_qdq._catalog.tables import TiedWeight
from keras_qdq._internals import keras_api
from keras_qdq._saving import BaseLayer, serializable, split_store
from keras_qdq._schemes import Scheme, get_scheme, scheme_from_config, spec_format
from keras_qdq._targets import DEFAULT
from keras_qdq.layers import _planning, _version1
from keras_qdq.layers._activation_quantizer import ActivationQuantizer
from keras_qdq.layers._epilogue import Epilogue
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._links import Linked, Links, Source
from keras_qdq.layers._operation_step import OperationStep
from keras_qdq.layers._plan import Arithmetic, Placement, Plan
from keras_qdq.layers._probe import Probe, current_probe
from keras_qdq.layers._weight_quantizer import WeightQuantizer
from keras_qdq.layers._weights import WeightSlot, find_slot


@serializable
class Quantized(keras_api.DeeplyTrainable, BaseLayer, Linked):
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
        placement, batch_norm = kwargs.pop("placement", Placement()), kwargs.pop("batch_norm", None)
        plan, planner = kwargs.pop("plan", None), kwargs.pop("planner", _planning.make_plan)
        links = kwargs.pop("links", None) or Links()
        ties, held = (tuple(kwargs.pop(name, ())) for name in ("ties", "held"))
        # Weights are rounded at full precision, and cast to the layer's compute type afterwards.
        kwargs.update(dtype=getattr(layer, "variable_dtype", "float32"), autocast=False)
        trainable = kwargs.pop("trainable", True)
        super().__init__(**kwargs)
        keras_api.adopt_signature(self, layer, "training", "site")
        self.layer = layer
        self.batch_norm = batch_norm
        self.scheme = get_scheme(scheme)
        self.placement = placement
        self.links = links
        self._plan, self._planner, self._ties, self._held = plan, planner, ties, held
        self._output_shapes: Any = None
        if not trainable:
            self.trainable = False

    @property
    def stateful(self) -> bool:
        return getattr(self.layer, "stateful", False)

    @property
    def reset_state(self) -> Any:
        """That of a recurrent layer. A wrapper of any other layer has no such attribute."""
        return self.layer.reset_state

    reset_states = reset_state

    # Structure

    @property
    def plan(self) -> Plan:
        """It is final once the wrapper is built."""
        return self._plan or self._planner(self.layer, self.scheme, self.placement)

    def source_path(self) -> str:
        """The name by which users know this layer."""
        return self.placement.path or self.name

    def last_stage(self) -> "Quantized":
        """The wrapper that makes the output: this one, or that of the layer's activation."""
        return self.activation or self

    def norm(self) -> Any:
        """The batch norm that this wrapper applies, if any."""
        view = self.plan.row.view
        return self.layer if view and view.is_batch_norm else self.batch_norm

    def float_weights(self) -> list[keras.Variable]:
        """The weights that the float model has too."""
        return [w for part in (self.layer, self.batch_norm) for w in getattr(part, "weights", [])]

    def weight_slots(self) -> list[tuple[WeightQuantizer, WeightSlot]]:
        """Those of a layer that is not linear."""
        pairs = zip(self.weight_quantizers, self.plan.weights, strict=True)
        return [(quantizer, find_slot(self.layer, weight)) for quantizer, weight in pairs]

    def weights_to_round(self) -> list[tuple[WeightQuantizer, tf.Tensor]]:
        if linear := self.linear():
            return [(quantizer, linear.kernel_to_round()) for quantizer in self.weight_quantizers]
        return [(quantizer, slot.value()) for quantizer, slot in self.weight_slots()]

    def quantizers_at(self, site: int) -> list[ActivationQuantizer]:
        """The output quantizers for one of the places where a shared layer is called."""
        count = len(self.output_quantizers) // self.placement.sites
        return list(self.output_quantizers)[site * count : (site + 1) * count]

    def output_source(self, site: int, index: int) -> Source | None:
        if self.activation is not None:
            return self.activation.output_source(site, index)
        if self.output_quantizers:
            return Source(self.quantizers_at(site)[index])
        if self.plan.row.range is Range.WEIGHT and self.plan.arithmetic is Arithmetic.INTEGER:
            return Source(*self.weight_slots()[0])
        return self.links.inputs.get(site) if self.plan.row.inherits_range else None

    def _input_scale(self, site: int, rounds: bool = True) -> tf.Tensor | None:
        """The scale of the input's grid, if it has one that is known. It is 0 while disabled."""
        source, saved = self.links.inputs.get(site), self.links.saved_scales.get(site)
        if not (self.output_quantizers and rounds):
            return None
        if source is None and saved is not None:
            return tf.convert_to_tensor(self.output_quantizers[0].enabled) * saved
        return source and source.scale()

    # Building

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = args or (kwargs.pop(next(iter(inspect.signature(self.layer.call).parameters))),)
        if self._output_shapes is None:  # Loading marks it as built, even if it could not be.
            self.built = False
        if isinstance(self.layer, TiedWeight) and not self.built:
            self.layer.tie(args[0])
        if not self.built:
            specs = keras.tree.map_structure(_as_spec, (args, _for_layer(kwargs)))
            with keras.name_scope(self.name, caller=self):
                outputs = self._layer_spec(*specs[0], **specs[1])
            self._build_for([x.shape for x in keras.tree.flatten(outputs)])
        if any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(args)):
            site, divisors = kwargs.get("site", 0), self.placement.divisors
            outputs = self.quantizers_at(site)
            self.links.connect(site, self.plan, outputs, divisors, args, _for_layer(kwargs))
        return super().__call__(*args, **kwargs)

    def _layer_spec(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.layer, keras.Layer) and not self.layer.built:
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
        self._plan = plan = self.plan
        if plan.row.view:
            self.activity_regularizer = self.layer.activity_regularizer
            view, shape = plan.row.view(self.layer), self._output_shapes[0]
            kernel: Any = view.kernel()
            self.channels = (
                shape[view.channel_axis(len(shape))] if kernel is None else kernel.shape[-1]
            )
            weights, shapes = [kernel] * len(plan.weights), [(self.channels,)]
        else:
            weights = [find_slot(self.layer, weight).variable for weight in plan.weights]
            shapes = list(self._output_shapes)
        self.weight_quantizers = [self._weight_quantizer(n, w.shape) for n, w in enumerate(weights)]
        shapes *= self.placement.sites if plan.output else 0
        self.output_quantizers = [self._output_quantizer(*entry) for entry in enumerate(shapes)]
        for quantizer in (*self.weight_quantizers, *self.output_quantizers):
            setattr(self, quantizer.name, quantizer)  # tf.train.Checkpoint skips lists of layers.
        self.activation = self._activation_stage() if plan.activation else None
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

    def _weight_quantizer(self, number: int, shape: Any) -> WeightQuantizer:
        weight = self.plan.weights[number]
        quantizer = WeightQuantizer(
            spec_format(weight.spec, weight.axis),
            weight.spec.learn_range,
            tuple(shape),
            trainable=self.trainable and self.layer.trainable,
            name=f"weight_quantizer_{number}",
        )
        if number in self._held:
            quantizer.grow("bounds")
        return quantizer

    def _output_quantizer(self, number: int, shape: Any) -> FakeQuant:
        spec, fixed = self.plan.output, self.plan.output_range
        assert spec is not None
        quantizer = FakeQuant.from_spec(
            spec, initial_range=fixed, name=f"output_quantizer_{number}"
        )
        quantizer.build(shape)
        quantizer.sharing.observes = fixed is None
        quantizer.feeds_loss = self.plan.row.range is Range.UNIT  # Until a layer reads it.
        if not self.trainable:
            quantizer.trainable = False
        return quantizer

    def _activation_stage(self) -> "Quantized":
        stage = Quantized(
            keras.layers.Activation(self.layer.activation, dtype=self.layer.dtype_policy),
            self.scheme,
            plan=self.plan.activation,
            placement=Placement(path=self.source_path(), sites=self.placement.sites),
            trainable=self.trainable,
            name="activation",
        )
        stage.build(self._output_shapes[0])
        stage.links.inputs.update(enumerate(map(Source, self.output_quantizers)))
        return stage

    # Running

    def call(
        self, inputs: Any, *args: Any, training: bool | None = None, site: int = 0, **kwargs: Any
    ) -> Any:
        probe = current_probe()
        if linear := self.linear(site, probe.rounds):
            x = linear.prepare(inputs, kwargs.get("mask", keras_api.get_mask(inputs)))
            y = _finish(probe, linear.output, *probe.linear(linear, x, training), training)
            y = linear.view.restore(y)
            return y if self.activation is None else self.activation(y, site=site)
        mode = training if self.placement.training is None else self.placement.training
        if isinstance(self.layer, keras.Layer) and mode is not None:
            kwargs["training"] = mode
        step, epilogue = self.operation(site, probe.rounds), Epilogue(clamp=self.plan.clamp)
        with keras_api.keeping_training_flag():
            outputs = probe.operation(step, (inputs, *args), kwargs, training)
        flat = keras.tree.flatten(outputs)
        quantizers: list[Any] = step.outputs or [None] * len(flat)
        for n, (quantizer, y) in enumerate(zip(quantizers, flat, strict=True)):
            if is_float(y):
                flat[n] = _finish(probe, quantizer, y, epilogue, training)
                keras_api.carry_attributes(y, flat[n])
        return keras.tree.pack_sequence_as(outputs, flat)

    def linear(self, site: int = 0, rounds: bool = True) -> LinearStep | None:
        """The step of a linear layer. Unless it `rounds`, that takes its input to be on no grid."""
        plan, spec = self.plan, self.scheme.activations
        if plan.row.view is None:
            return None
        is_dynamic = rounds and plan.arithmetic is Arithmetic.DYNAMIC
        return LinearStep(
            path=self.source_path(),
            view=plan.row.view(self.layer),
            plan=plan,
            target=DEFAULT,
            channels=self.channels,
            factor=self.placement.gain,
            norm=self.norm(),
            statistics_live=getattr(self, "statistics_live", None),
            pinned=self.placement.training,
            weights=self.weight_quantizers[0] if plan.weights else None,
            output=self.output_quantizers[site] if plan.output else None,
            input_scale=functools.partial(self._input_scale, site, rounds),
            dynamic=spec_format(spec).element if spec and is_dynamic else None,
        )

    def operation(self, site: int = 0, rounds: bool = True) -> OperationStep:
        """Likewise, the step of any other layer."""
        return OperationStep(
            key=(self, site),
            path=self.source_path(),
            layer=self.layer,
            plan=self.plan,
            target=DEFAULT,
            weights=self.weight_slots(),
            outputs=self.quantizers_at(site),
            source=self.links.inputs.get(site) if rounds else None,
            divisors=self.links.divisors.get(site, {}) if rounds else {},
            input_scale=functools.partial(self._input_scale, site, rounds),
        )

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
        if not self.built or isinstance(self.layer, TiedWeight):
            return None
        return {"output_shapes": [list(shape) for shape in self._output_shapes]}

    def build_from_config(self, config: dict[str, Any]) -> None:
        # A layer may leave its sublayers to its first call, which a flat model is about to make.
        needs_inner = self.placement.path or (self._plan and self._plan.weights)
        inner = keras_api.sublayers(self.layer) if needs_inner else []
        if all(getattr(part, "built", True) for part in (self.layer, *inner)):
            self._build_for(config["output_shapes"])

    def save_own_variables(self, store: Any) -> None:
        """Adds the inputs' scales, since a cut of the model may leave out their quantizers."""
        super().save_own_variables(store)
        for site in range(self.placement.sites) if self.built and self.plan.row.view else ():
            if (scale := self._input_scale(site)) is not None:
                store[f"input_scale_{site}"] = scale.numpy()

    def load_own_variables(self, store: Any) -> None:
        numbered, extras = split_store(store)
        super().load_own_variables(numbered)
        self.links.saved_scales = {int(key.rpartition("_")[2]): extras[key] for key in extras}

    def get_config(self) -> dict[str, Any]:
        serialize = keras.saving.serialize_keras_object
        ties = [id(self.float_weights()[index]) for index in self.placement.tied]
        quantizers = getattr(self, "weight_quantizers", [])
        held = [n for n, q in enumerate(quantizers) if q.stores_range and not q.learn_range]
        return {
            **super().get_config(),
            "layer": serialize(self.layer),
            "batch_norm": serialize(self.batch_norm),
            "scheme": dataclasses.asdict(self.scheme),
            "placement": dataclasses.asdict(self.placement),
            "plan": self._plan and self._plan.get_config(),
            "links": self.links.get_config(),
            "ties": ties,
            "held": held,
        }

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any], version: int) -> dict[str, Any]:
        deserialize = keras.saving.deserialize_keras_object
        scheme = scheme_from_config(config["scheme"])
        arguments = config | {
            "layer": deserialize(config["layer"]),
            "batch_norm": deserialize(config["batch_norm"]),
            "scheme": scheme,
            "placement": Placement(**config["placement"]),
        }
        if version == 1:
            return arguments | {
                "planner": _version1.make_plan,
                "links": Links((), _version1.row_of),
            }
        plan = config["plan"] and Plan.from_config(config["plan"])
        if plan and plan.scheme == scheme:  # A config may have been edited.
            return arguments | {"plan": plan, "links": Links(config["links"])}
        return arguments | {"plan": None, "links": None, "held": ()}


def _finish(probe: Probe, quantizer: Any, x: tf.Tensor, epilogue: Epilogue, training: Any) -> Any:
    if quantizer is None:
        return probe.unrounded(x, epilogue)
    return probe.activation(quantizer, x, epilogue, training)


def _for_layer(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in ("site", "training")}


def _as_spec(value: Any) -> Any:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return keras.KerasTensor(tuple(value.shape), value.dtype)
    return value
