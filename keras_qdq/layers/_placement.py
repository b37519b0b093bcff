"""What a wrapper's place in a model adds to the layer that it wraps."""

import dataclasses
import math

from keras_qdq.layers._fake_quant import Clamp


@dataclasses.dataclass(frozen=True)
class Placement:
    """`quantize_model` decides these. They are saved, so a new field needs a default."""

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

    def clamp(self) -> Clamp | None:
        return (0.0, self.relu_max or math.inf) if self.relu else None
