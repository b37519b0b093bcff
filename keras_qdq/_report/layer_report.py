"""What the report says of one layer."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """One layer. A field is None where it does not apply, or needs data that was not given."""

    name: str
    """The layer's path in the source model, which a `Rule` can match."""
    kind: str
    format: str
    """Such as `"w4a8"`, `"w8"`, `"a8"`, `"w4a8 dynamic g32"` or `"float"`."""
    range: tuple[float, float] | None
    """The lowest and highest output; None until the layer has seen data."""
    weight_snr_db: float | None
    snr_db: float | None
    """Of the output's rounding and clipping."""
    clipped: float | None
    """The share of output values outside the range, from 0 to 1."""
    size_bytes: int
    """Of its weights, scales and bias in the target's file, or else in LiteRT's."""
    harm: float | None
    """The relative error of the model's output when only this layer is quantized."""
    is_estimate: bool = False
    """Whether `harm` comes from a gradient, and not from a pass of its own."""
