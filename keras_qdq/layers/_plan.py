"""The decisions that were made for a wrapper. They are saved, so a new field needs a default."""

import dataclasses
import enum
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_qdq._catalog.rows import CLAMPS, Range, Row
from keras_qdq._internals import keras_api
from keras_qdq._saving import FORMAT_VERSION
from keras_qdq._schemes import QuantSpec, Scheme, scheme_from_config, spec_from_config
from keras_qdq.ops._types import NO_CLAMP, Clamp


@dataclasses.dataclass(frozen=True)
class Placement:
    """What a layer's place in the model adds to the layer. `quantize_model` decides this."""

    path: str | None = None
    """The layer's path in the source model."""
    relu: bool = False
    """Whether the ReLU that followed is fused in."""
    relu_max: float | None = None
    gain: float = 1.0
    """A constant factor that followed, and is folded into kernel and bias."""
    input_gain: float = 1.0
    """A positive constant factor that came before, and is folded into the kernel."""
    sites: int = 1
    """The number of call sites of the layer in the model. Each call site has separate ranges."""
    rounds_output: bool = True
    """False where the output already lies on the grid of the inputs."""
    apart: tuple[int, ...] = ()
    """The operands that do not share the output's range, since other layers read them too."""
    prepares_input: bool = False
    """Whether the layer is a leading `Normalization`, or rescales or moves its raw input."""
    training: bool | None = None
    """The value of `training` that the source model always passes to the layer, if any."""
    is_identity: bool = False
    """Whether tracing showed that the layer acts in training only."""
    float_reason: str | None = None
    """Why the layer stays in float, if it does."""
    float_by_rule: bool = False
    """Whether staying in float is wanted: a rule says so, or the values must not be rounded."""
    divisors: tuple[int, ...] = ()
    """The positions of the tensors that the layer divides by, among its tensor arguments."""
    source_weights: tuple[int | None, ...] = ()
    """For each float weight of the layer, its index among the weights of the source model."""
    source_count: int = 0
    """How many weights the source model has."""
    tied: tuple[int, ...] = ()
    """The positions of the layer's float weights that another wrapper holds too."""
    format_version: int = FORMAT_VERSION
    """The format version of the release that built the graph."""

    def __post_init__(self) -> None:
        for name in ("apart", "divisors", "source_weights", "tied"):  # JSON has only lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))


class Arithmetic(enum.StrEnum):
    """How the device is meant to compute a layer."""

    INTEGER = "integer"
    DYNAMIC = "dynamic"  # In integers, on an input that is rounded at run time.
    FLOAT = "float"  # On dequantized weights, if those are rounded.


class WeightSlot(NamedTuple):
    """Where a layer reads a weight."""

    variable: keras.Variable
    lora: keras.Layer | None = None
    """The embedding layer whose LoRA factors are added to the variable before rounding."""

    def value(self) -> tf.Tensor:
        if self.lora is None:
            return tf.convert_to_tensor(self.variable)
        return tf.cast(self.lora.embeddings, self.variable.dtype)

    def assignments(self, value: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        """Returns the (variable, value) pairs that make the layer compute with `value`."""
        factors = keras_api.lora_weights(self.lora)[2:]
        return [(self.variable, value), *((b, tf.zeros(b.shape, b.dtype)) for b in factors)]


@dataclasses.dataclass(frozen=True)
class WeightPlan:
    """One weight to round."""

    spec: QuantSpec
    axis: int | None = -1
    """The axis of the weight's output channels."""
    part: int = 0
    """Which layer has the weight: 0 for the wrapped layer, and from 1 up its sublayers."""
    key: str | int = "kernel"
    """The attribute that holds the weight, or its position among that layer's own weights."""
    stores_range: bool = False
    """Whether the range is a variable, as a learned or held range is (`WeightQuantizer.hold`)."""

    def find_in(self, layer: keras.Layer) -> WeightSlot:
        part = keras_api.with_sublayers(layer)[self.part]
        if isinstance(self.key, int):
            return WeightSlot(keras_api.own_weights(part)[self.key])
        if self.key == "embeddings" and (lora := keras_api.lora_weights(part)):
            return WeightSlot(lora[0], part)
        if not isinstance(weight := getattr(part, self.key, None), keras.Variable):
            raise ValueError(
                f"Layer {part.name!r} is registered with the weight {self.key!r}, but that "
                "attribute is not a Keras variable. Correct the name in `register_layer`."
            )
        return WeightSlot(weight)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A wrapper's quantizers and arithmetic, from the layer's traits, scheme and placement."""

    scheme: Scheme
    settings: dict[str, str]
    """The layer's class, and the attributes that its traits (`Row`) may depend on."""
    row: Row
    is_opaque: bool
    """Whether the catalog did not know the layer."""
    arithmetic: Arithmetic
    weights: tuple[WeightPlan, ...]
    output: QuantSpec | None
    """The spec of each output's quantizer, or None if the outputs have no quantizer."""
    output_range: tuple[float, float] | None
    """The output's range if it is fixed, or None if it is observed."""
    relu: str | None
    """The function, "relu" or "relu6", that runs in one pass with the output quantizer."""
    activation: "Plan | None"
    """The plan of a second wrapper, for a built-in activation that is more than a ReLU."""

    @property
    def clamp(self) -> Clamp:
        return CLAMPS.get(self.relu, NO_CLAMP)

    def is_for(self, layer: keras.Operation, scheme: Scheme) -> bool:
        """Whether the plan still fits. An edit, such as dropping a final softmax, voids it."""
        return scheme == self.scheme and settings_of(layer, self.settings) == self.settings


def settings_of(layer: keras.Operation, names: Iterable[str]) -> dict[str, str]:
    """Returns the named attributes of `layer` as strings, for comparing and saving.

    Functions and classes go by their names, and other objects by the name of their class.
    """

    def text(value: Any) -> str:
        if isinstance(value, numbers.Real):
            return str(float(value))
        return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)

    return {name: text(getattr(layer, name)) for name in names if hasattr(layer, name)}


def plan_from_config(config: dict[str, Any]) -> Plan:
    """Rebuilds a plan from the result of `dataclasses.asdict`."""
    return Plan(
        scheme_from_config(config["scheme"]),
        config["settings"],
        Row(**config["row"] | {"range": Range(config["row"]["range"])}),
        config["is_opaque"],
        Arithmetic(config["arithmetic"]),
        tuple(WeightPlan(**w | {"spec": spec_from_config(w["spec"])}) for w in config["weights"]),
        config["output"] and spec_from_config(config["output"]),
        config["output_range"] and tuple(config["output_range"]),
        config["relu"],
        config["activation"] and plan_from_config(config["activation"]),
    )
