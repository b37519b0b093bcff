"""The wrapper that quantizes one layer or operation."""

import dataclasses
from typing import Any

import keras

from keras_qdq._catalog.registry import Usage
from keras_qdq._catalog.rows import Range
from keras_qdq._internals import keras_api
from keras_qdq._saving import serializable, split_store
from keras_qdq._schemes import Scheme, get_scheme, scheme_from_config, spec_format
from keras_qdq._targets import DEFAULT, target_in_force
from keras_qdq.layers import _planning, _version1
from keras_qdq.layers._enclosing import note_enclosing_models
from keras_qdq.layers._fake_quant import FakeQuant, output_quantizer
from keras_qdq.layers._hook import current_hook
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._links import Link, Linked, Source
from keras_qdq.layers._plan import Arithmetic, Placement, Plan, plan_from_config
from keras_qdq.layers._steps import OperationStep
from keras_qdq.layers._weight_quantizer import WeightQuantizer
from keras_qdq.layers._wrapper import Wrapper


@serializable
class Quantized(Wrapper, Linked):
    """Runs a layer with fake-quantized weights, and fake-quantizes its output.

    The input is left as it comes, so start a model with a `FakeQuant`. In a Functional or
    Sequential model the wrapper finds the quantizer of its input, and rounds the bias as the device
    will.

    A `Quantized` recurrent layer also has `stateful` and `reset_state()`. Apart from those two and
    `layer`, all that this class adds to a Keras layer is internal.

    Args:
        layer: Any float layer.
        scheme: A `Scheme`, or the name of one.
        **kwargs: The arguments of any Keras layer, such as `name`.

    Attributes:
        layer: The wrapped layer. It keeps its float weights, and they are the ones that train.

    Raises:
        TypeError: If `layer` is not a Keras 3 layer instance, or `scheme` has the wrong type.
        ValueError: If `layer` is already quantized, or no scheme has the given name.

    Examples:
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
        links, ties = kwargs.pop("links", None), tuple(kwargs.pop("ties", ()))
        trainable, target_name = kwargs.pop("trainable", True), kwargs.pop("target_name", None)
        super().__init__(layer, **kwargs)
        self.batch_norm = batch_norm
        self.scheme = get_scheme(scheme)
        self.placement = placement
        self.target_name: str | None = target_name
        self.links = tuple(links or (Link() for _ in range(placement.sites)))
        self._plan, self._planner, self._ties = plan, planner, ties
        if not trainable:
            self.trainable = False

    @property
    def plan(self) -> Plan:
        """The plan that the wrapper was built or saved with, or a new one if that does not fit."""
        if self._plan and self._plan.is_for(self.layer, self.scheme):
            return self._plan
        return self._planner(self.layer, self.scheme, self.placement)

    def source_path(self) -> str:
        """Returns the name by which users know this layer."""
        return self.placement.path or self.name

    def float_reason(self) -> str | None:
        return self.placement.float_reason

    def last_stage(self) -> "Quantized":
        """Returns the wrapper of the layer's built-in activation, or else this wrapper."""
        return self.activation or self

    def norm(self) -> Any:
        """Returns the batch norm that this wrapper applies, if any."""
        view = self.plan.row.view
        return self.layer if view and view.is_batch_norm else self.batch_norm

    def float_weights(self) -> list[keras.Variable]:
        """Returns the weights that the float model has too."""
        return [w for part in (self.layer, self.batch_norm) for w in getattr(part, "weights", [])]

    def step(self, site: int = 0) -> LinearStep | OperationStep:
        """Returns the layer call that runs at the given call site."""
        plan, count = self.plan, len(self.output_quantizers) // self.placement.sites
        inputs: dict[str, Any] = {
            "path": self.source_path(),
            "layer": self.layer,
            "plan": plan,
            "placement": self.placement,
            "link": self.links[site],
            "weights": list(self.weight_quantizers),
            "outputs": list(self.output_quantizers)[site * count : (site + 1) * count],
            "target": target_in_force(self.target_name),
        }
        if plan.row.view is None:
            return OperationStep(**inputs)
        dynamic = None
        if plan.arithmetic is Arithmetic.DYNAMIC and plan.scheme.activations:
            weights = self.weight_quantizers[0]
            element = spec_format(plan.scheme.activations).element
            dynamic = (inputs["target"] or DEFAULT).dynamic_format(
                plan.row.view.product, weights.weight_shape, weights.format, element
            )
        return LinearStep(
            view=plan.row.view(self.layer),
            channels=self.channels,
            norm=self.norm(),
            statistics_live=getattr(self, "statistics_live", None),
            dynamic=dynamic,
            **inputs,
        )

    def output_source(self, site: int, index: int) -> Source | None:
        step = self.last_stage().step(site)
        if step.outputs:
            return Source(step.outputs[index])
        if step.plan.row.range is Range.WEIGHT and step.plan.arithmetic is Arithmetic.INTEGER:
            return Source(step.weights[0], lambda: step.weights_to_round()[0][1])
        return step.link.source if step.plan.row.inherits_range and step.link.keeps_grid else None

    def call(
        self, inputs: Any, *args: Any, training: bool | None = None, site: int = 0, **kwargs: Any
    ) -> Any:
        note_enclosing_models()
        mode = training if self.placement.training is None else self.placement.training
        if isinstance(self.layer, keras.Layer) and mode is not None:
            kwargs["training"] = mode
        y = current_hook().run(self.step(site), (inputs, *args), kwargs, bool(training))
        return y if self.activation is None else self.activation(y, site=site)

    def connect(self, site: int, args: Any, kwargs: dict[str, Any]) -> None:
        step = self.step(site)
        step.link.connect(step, args, kwargs)

    def build_for_outputs(self, shapes: list[Any]) -> None:
        self.tie_weights(keras_api.objects_being_loaded())
        self._plan = plan = self.plan
        if plan.row.view:
            self.activity_regularizer = self.layer.activity_regularizer
            view = plan.row.view(self.layer)
            weights: list[Any] = [view.kernel()]
            self.channels = view.count_channels(weights[0], shapes[0])
            shapes = [(self.channels,)]
        else:
            weights = [weight.find_in(self.layer).variable for weight in plan.weights]
        trains = self.trainable and getattr(self.layer, "trainable", True)
        options: dict[str, Any] = {
            "trainable": trains,
            "target_name": self.target_name,
            "is_operand": plan.row.is_operand and plan.arithmetic is Arithmetic.INTEGER,
        }
        self.weight_quantizers = [
            WeightQuantizer(entry, weights[n].shape, name=f"weight_quantizer_{n}", **options)
            for n, entry in enumerate(plan.weights)
        ]
        self.output_quantizers = [
            output_quantizer(plan, own, name=f"output_quantizer_{n}", target_name=self.target_name)
            for n, own in enumerate(shapes * self.placement.sites if plan.output else ())
        ]
        for quantizer in () if self.trainable else self.output_quantizers:
            quantizer.trainable = False
        for quantizer in (*self.weight_quantizers, *self.output_quantizers):
            setattr(self, quantizer.name, quantizer)  # tf.train.Checkpoint skips lists of layers.
        self.activation = self._activation_stage() if plan.activation else None
        if self.norm() is not None:
            self.statistics_live = self.add_state("statistics_live", 1)

    def tie_weights(self, known: dict[Any, Any]) -> None:
        """Restores the sharing of weights that were shared when the config was taken."""
        holders = keras_api.with_sublayers(self)
        for index, tie in zip(self.placement.tied, self._ties, strict=False):
            weight = self.float_weights()[index]
            if (first := known.setdefault(("tie", tie), weight)) is not weight:
                for holder in holders:
                    keras_api.replace_weight(holder, weight, first)

    def _activation_stage(self) -> "Quantized":
        assert self.plan.activation is not None
        activation, policy = self.layer.activation, self.layer.dtype_policy
        function = keras.layers.Activation(activation, dtype=policy, name="activation")
        row, usage = self.plan.activation.row, Usage(function, [self._output_shapes[0]])
        stage = Quantized(
            function,
            self.scheme,
            plan=self.plan.activation,
            placement=Placement(path=self.source_path(), sites=self.placement.sites),
            links=[Link.behind(quantizer, row, usage) for quantizer in self.output_quantizers],
            target_name=self.target_name,
            trainable=self.trainable,
            name="activation",
        )
        stage.build(self._output_shapes[0])
        return stage

    def build_from_config(self, config: dict[str, Any]) -> None:
        # A layer may build its sublayers only in its first call. A flat model is about to make that
        # call, so building can wait.
        needs_inner = self.placement.path or (self._plan and self._plan.weights)
        inner = keras_api.sublayers(self.layer) if needs_inner else []
        if all(part.built for part in inner):
            super().build_from_config(config)

    def save_own_variables(self, store: Any) -> None:
        """Also saves the inputs' scales, since a cut of the model may omit their quantizers."""
        super().save_own_variables(store)
        for site in range(self.placement.sites) if self.built and self.plan.row.view else ():
            if (scale := self.step(site).input_scale()) is not None:
                store[f"input_scale_{site}"] = scale.numpy()

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        _, extras = split_store(store)
        for site, link in enumerate(self.links):
            link.saved_scale = extras.get(f"input_scale_{site}")

    def get_config(self) -> dict[str, Any]:
        serialize = keras.saving.serialize_keras_object
        plan: Any = self._plan and dataclasses.asdict(self._plan, dict_factory=_without_enums)
        for n, quantizer in enumerate(self.weight_quantizers if self._output_shapes else ()):
            plan["weights"][n]["stores_range"] = quantizer.stores_range
        return {
            **super().get_config(),
            "layer": serialize(self.layer),
            "batch_norm": serialize(self.batch_norm),
            "scheme": dataclasses.asdict(self.scheme),
            "placement": dataclasses.asdict(self.placement),
            "plan": plan,
            "links": [link.get_config() for link in self.links],
            "target_name": self.target_name,
            "ties": [id(self.float_weights()[index]) for index in self.placement.tied],
        }

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any], version: int) -> dict[str, Any]:
        for name in ("layer", "batch_norm"):
            config[name] = keras.saving.deserialize_keras_object(config[name])
        config["scheme"] = scheme_from_config(config["scheme"])
        fields: dict[str, Any] = {"format_version": version, **config["placement"]}
        fields.pop("observes_range", None)  # Version 2 saved this, and its plans repeat it.
        config["placement"] = placement = Placement(**fields)
        if version == 1:
            links = [Link(keeps_grid=True, row_of=_version1.row_of) for _ in range(placement.sites)]
            return config | {"planner": _version1.make_plan, "links": links}
        plan = config["plan"] and plan_from_config(config["plan"])
        return config | {"plan": plan, "links": [Link(**link) for link in config["links"]]}


def _without_enums(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: str(value) if isinstance(value, str) else value for name, value in fields}
