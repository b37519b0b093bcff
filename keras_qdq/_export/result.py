"""What an export returns, and what it raises."""

import collections
import dataclasses
from pathlib import Path


class ExportError(ValueError):
    """The file would not compute what was trained. No file has been written or changed."""


class ConversionError(ExportError):
    """A converter or runtime has failed. `cure` is for when a fixed batch size does not help."""

    def __init__(
        self, cause: str, cure: str = "Replace the layer, or export with format='saved_model'."
    ) -> None:
        super().__init__(f"{cause} {cure}")
        self.cause = cause


@dataclasses.dataclass(frozen=True)
class ExportReport:
    """What was written and, if `verify` was given, how its runtime agrees with the model.

    A step is the distance between two integers of an output. For a float output it is 1/255 of
    the output's range.
    """

    path: Path
    size_bytes: int
    float_ops: list[str] = dataclasses.field(default_factory=list)
    """One `"layer: OP"` for each operation that computes in float."""
    samples: int | None = None
    top1_agreement: float | None = None
    """The share, 0 to 1, of equal answers; None if no output has classes to choose from."""
    max_error_steps: float | None = None
    mismatch_fraction: float | None = None
    """The share of output values that are not the same integer."""
    first_mismatch: str | None = None
    """The first layer that is further off than rounding explains, if there is one."""

    def __str__(self) -> str:
        kinds = collections.Counter(op.rpartition(": ")[2] for op in self.float_ops)
        floats = ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "none"
        lines = [f"{self.path}: {self.size_bytes:,} bytes", f"  float ops:       {floats}"]
        if self.samples is not None:
            lines.append(f"  verified on:     {self.samples:,} samples")
            if self.top1_agreement is not None:
                lines.append(f"  top-1 agreement: {self.top1_agreement:.2%}")
            lines.append(
                f"  outputs differ:  {self.mismatch_fraction:.3%}, "
                f"by at most {self.max_error_steps:.3g} step(s)"
            )
        if self.first_mismatch is not None:
            lines.append(f"  first mismatch:  layer {self.first_mismatch!r}")
        return "\n".join(lines)
