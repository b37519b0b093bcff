"""What was decided for a wrapper. It is saved, so a new field needs a default."""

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
    """What its place in a model adds to the layer. `quantize_model` decides this."""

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
    """How often the model calls the layer. Each call has ranges of its own."""
    rounds_output: bool = True
    """False where the output already lies on the grid of the inputs."""
    apart: tuple[int, ...] = ()
    """The operands that do not share the output's range, since other layers read them too."""
    prepares_input: bool = False
    """Whether it is a leading `Normalization`, or rescales or moves that layer's raw input."""
    training: bool | None = None
    """The mode that the source model pins the layer to."""
    is_identity: bool = False
    """Whether tracing showed that the layer acts in training only."""
    float_reason: str | None = None
    """Why the layer stays in float, if it does."""
    float_by_rule: bool = False
    """Whether that is wanted: a rule says so, or its values must not be rounded."""
    divisors: tuple[int, ...] = ()
    """Which of the tensors among its arguments it divides by."""
    source_weights: tuple[int | None, ...] = ()
    """For each of its float weights, the index of the original among the source model's."""
    source_count: int = 0
    """How many weights the source model has."""
    tied: tuple[int, ...] = ()
    """Which of its float weights another wrapper holds too."""
    format_version: int = FORMAT_VERSION
    """That of the release which has built the graph."""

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
    """The embedding whose LoRA factors are added to it before it is rounded."""

    def value(self) -> tf.Tensor:
        if self.lora is None:
            return tf.convert_to_tensor(self.variable)
        return tf.cast(self.lora.embeddings, self.variable.dtype)

    def assignments(self, value: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        """What to put in which variable, for the layer to compute with `value`."""
        factors = keras_api.lora_weights(self.lora)[2:]
        return [(self.variable, value), *((b, tf.zeros(b.shape, b.dtype)) for b in factors)]


@dataclasses.dataclass(frozen=True)
class WeightPlan:
    """One weight to round."""

    spec: QuantSpec
    axis: int | None = -1
    """That of its output channels."""
    part: int = 0
    """Which layer has it: 0 for the wrapped one, and from 1 its sublayers."""
    key: str | int = "kernel"
    """The attribute that holds it, or its position among that layer's own weights."""
    stores_range: bool = False
    """Whether its range is a variable, as a learned or a held one is."""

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
    """The wrapper's quantizers and its way of running, which follow from row, scheme and place."""

    scheme: Scheme
    settings: dict[str, str]
    """The layer's class, and those of its attributes that a row may depend on."""
    row: Row
    is_opaque: bool
    """Whether the catalog did not know the layer."""
    arithmetic: Arithmetic
    weights: tuple[WeightPlan, ...]
    output: QuantSpec | None
    """That of each output's quantizer, if they have one."""
    output_range: tuple[float, float] | None
    """Set if it is fixed, and not observed."""
    relu: str | None
    """The function, "relu" or "relu6", that runs in one pass with the output quantizer."""
    activation: "Plan | None"
    """That of a second wrapper, for a built-in activation that is more than a ReLU."""

    @property
    def clamp(self) -> Clamp:
        return CLAMPS.get(self.relu, NO_CLAMP)

    def is_for(self, layer: keras.Operation, scheme: Scheme) -> bool:
        """False once the layer or its config has been edited, as to drop a final softmax."""
        return scheme == self.scheme and settings_of(layer, self.settings) == self.settings


def settings_of(layer: keras.Operation, names: Iterable[str]) -> dict[str, str]:
    """Functions and classes go by their names, and any other object by that of its class."""

    def text(value: Any) -> str:
        if isinstance(value, numbers.Real):
            return str(float(value))
        return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)

    return {name: text(getattr(layer, name)) for name in names if hasattr(layer, name)}


def plan_from_config(config: dict[str, Any]) -> Plan:
    """The inverse of `dataclasses.asdict`."""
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
