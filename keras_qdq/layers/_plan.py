"""What was decided for a wrapper. It is saved, so a new field needs a default."""

import dataclasses
import enum
from typing import Any

from keras_qdq._catalog.rows import CLAMPS, Row
from keras_qdq._schemes import QuantSpec, Scheme, scheme_from_config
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
    sites: int = 1
    """How often the model calls the layer. Each call has ranges of its own."""
    rounds_output: bool = True
    """False where the output already lies on the grid of the inputs."""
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

    def __post_init__(self) -> None:
        for name in ("divisors", "source_weights", "tied"):  # JSON has only lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))


class Arithmetic(enum.StrEnum):
    """How the device is meant to compute a layer."""

    INTEGER = "integer"
    DYNAMIC = "dynamic"  # In integers, on an input that is rounded at run time.
    FLOAT = "float"  # On dequantized weights, if those are rounded.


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


@dataclasses.dataclass(frozen=True)
class Plan:
    """The wrapper's quantizers and its way of running, which follow from row, scheme and place."""

    scheme: Scheme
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

    def get_config(self) -> dict[str, Any]:
        return vars(self) | {
            "scheme": dataclasses.asdict(self.scheme),
            "row": self.row.get_config(),
            "arithmetic": str(self.arithmetic),
            "weights": [dataclasses.asdict(weight) for weight in self.weights],
            "output": self.output and dataclasses.asdict(self.output),
            "activation": self.activation and self.activation.get_config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Plan":
        weights = [WeightPlan(**w | {"spec": QuantSpec(**w["spec"])}) for w in config["weights"]]
        objects: dict[str, Any] = {
            "scheme": scheme_from_config(config["scheme"]),
            "row": Row.from_config(config["row"]),
            "arithmetic": Arithmetic(config["arithmetic"]),
            "weights": tuple(weights),
            "output": config["output"] and QuantSpec(**config["output"]),
            "output_range": config["output_range"] and tuple(config["output_range"]),
            "activation": config["activation"] and cls.from_config(config["activation"]),
        }
        return cls(**config | objects)
