"""The report as data, and as text, HTML and bar charts."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from keras_qdq._report.tables import Column, as_html, as_text, pyplot, with_short_numbers

# The heading, the field, how to write it, and whether it is aligned to the right.
_COLUMNS: list[tuple[str, str, Callable[[Any], str], bool]] = [
    ("Layer", "name", str, False),
    ("Kind", "kind", str, False),
    ("Format", "format", str, False),
    ("Range", "range", lambda ends: f"{ends[0] + 0:.3g} to {ends[1]:.3g}", True),
    ("Weight SNR", "weight_snr_db", "{:.1f} dB".format, True),
    ("Output SNR", "snr_db", "{:.1f} dB".format, True),
    ("Clipped", "clipped", "{:.2%}".format, True),
    ("Bytes", "size_bytes", "{:,}".format, True),
    ("Harm", "harm", "{:.2%}".format, True),
]
# Each panel's title, the factor on its values, and its fields with their labels.
_PANELS: list[tuple[str, float, dict[str, str | None]]] = [
    ("Harm: output error (%)", 100, {"harm": None}),
    ("Signal to noise (dB)", 1, {"weight_snr_db": "weights", "snr_db": "output"}),
    ("Clipped (%)", 100, {"clipped": None}),
    ("Size (bytes)", 1, {"size_bytes": None}),
]


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """One row of a `Report`. A field is None if it does not apply, or needs data and had none.

    A fused batch norm or ReLU belongs to the row of the layer before it.
    """

    name: str
    """The layer's path in the source model, which a `Rule` can match."""
    kind: str
    """The name of the layer's class. A `"FakeQuant"` row is the quantizer of an input."""
    format: str
    """The bits of weights and output, such as `"w4a8"`, `"a8"`, `"w4a8 dynamic g32"`, `"float"`."""
    range: tuple[float, float] | None
    """The lower and upper end of the output's range, or None until the layer has seen data."""
    weight_snr_db: float | None
    """The signal-to-noise ratio of the rounded weights, in decibels."""
    snr_db: float | None
    """The output's signal-to-noise ratio in decibels, with no earlier activation rounded."""
    clipped: float | None
    """The share of outputs more than half a quantization step outside the range, from 0 to 1."""
    size_bytes: int
    """The bytes of the weights, scales and bias in the target's file, or by default in LiteRT's.

    A tied table counts only for the first layer that uses it.
    """
    harm: float | None
    """The relative RMS error of the model's output when only this layer is quantized.

    With several outputs it is the worst error. An entry of an output that is too small for the
    output's range counts as a separate output.
    """
    is_estimate: bool = False
    """Whether `harm` was estimated from a gradient, and not measured in a separate pass."""


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `report`. Print it, show it in a notebook, or call `plot`."""

    model_name: str
    """The name of the model."""
    rows: list[LayerReport]
    """One `LayerReport` per layer, by descending `harm`, or without data in the model's order."""
    float_layers: dict[str, str]
    """Maps the path of each layer that stays in float to the reason."""
    unranged: list[str]
    """The paths of the layers that have seen no data, and so do not round their output yet."""
    samples: int = 0
    """How many samples were measured, or 0 without data."""
    output_error: float | None = None
    """The relative RMS error of the model's output with all layers quantized; None without data."""
    findings: list[str] = dataclasses.field(default_factory=list)
    """One message for each way in which rounding ruins the model, with its cause and a cure."""
    quantized_share: float = 1.0
    """The share of the model's kernels, tables and other matrices that is rounded, from 0 to 1."""

    @property
    def size_bytes(self) -> int:
        """The bytes of all weights, scales and biases. A file adds its own structure to these."""
        return sum(row.size_bytes for row in self.rows)

    def plot(self, top: int = 20) -> Any:
        """Draws the first rows as bar charts.

        Args:
            top: How many rows to draw.

        Returns:
            The matplotlib figure.

        Raises:
            ImportError: If matplotlib is not installed.
        """
        kind = "most harmful" if self.samples else "first"
        shown = f"the {top} {kind} of " * (top < len(self.rows))
        title = f"Model {self.model_name!r}: {shown}{len(self.rows)} layers"
        return _plot(title, self.rows[:top])

    def __repr__(self) -> str:
        return as_text(self._title(), self._columns(), self._notes())

    def _repr_html_(self) -> str:
        return as_html(self._title(), self._columns(), self._notes())

    def _columns(self) -> list[Column]:
        """Returns the columns that are not empty, each with its heading first."""
        columns = []
        for heading, field, write, is_right in _COLUMNS:
            values = [getattr(row, field) for row in self.rows]
            if any(value is not None for value in values):
                cells = ["" if value is None else write(value) for value in values]
                if field == "harm":
                    cells = ["~" * r.is_estimate + c for r, c in zip(self.rows, cells, strict=True)]
                columns.append(([heading, *cells], is_right))
        return columns

    def _title(self) -> str:
        title = f"Model {self.model_name!r}: {self.size_bytes:,} bytes of weights."
        share = math.floor(self.quantized_share * 1000) / 1000
        title += f" {share:.1%} of its matrices are quantized."
        if self.output_error is not None:
            title += f" On {self.samples} samples, its output is {self.output_error:.2%} off float."
        return title

    def _notes(self) -> list[str]:
        notes = [f"{path} stays in float: {reason}" for path, reason in self.float_layers.items()]
        if any(row.is_estimate for row in self.rows):
            notes.append("~ marks an estimate. `quick=False` measures each layer.")
        if self.unranged:
            notes.append(f"No range yet, so calibrate or train first: {', '.join(self.unranged)}")
        return notes + self.findings


def _plot(heading: str, rows: list[LayerReport]) -> Any:
    panels = [
        (title, factor, fields)
        for title, factor, fields in _PANELS
        if any(getattr(row, field) is not None for row in rows for field in fields)
    ]
    size = (3 + 2.2 * len(panels), 1.5 + 0.28 * len(rows))
    figure, (axes,) = pyplot().subplots(
        1, len(panels), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for axis, (title, factor, fields) in zip(axes, panels, strict=True):
        height = 0.8 / len(fields)
        for n, (field, label) in enumerate(fields.items()):
            positions = [i - 0.4 + (n + 0.5) * height for i in range(len(rows))]
            lengths = [_length(getattr(row, field)) * factor for row in rows]
            color = f"C{n + 1 if label else 0}"
            bars = axis.barh(positions, lengths, height, label=label, color=color)
            if len(fields) == 1:  # Beside one long bar, the others can be read only as numbers.
                texts = [f"{x:,.0f}" if x >= 10 else f"{x:.2g}" * (x >= 0.01) for x in lengths]
                axis.bar_label(bars, texts, padding=2, fontsize="small")
        axis.set_title(title, fontsize="medium")
        # A trace of a percent should not fill its panel.
        axis.set_xlim(min(0, axis.dataLim.x0), max(1, axis.dataLim.x1 * 1.3))
        axis.spines[["top", "right"]].set_visible(False)
        if "size_bytes" in fields:
            with_short_numbers(axis)
    figure.suptitle(heading, parse_math=False)
    names = [f"{row.name} ({row.format})" for row in rows]
    axes[0].set_yticks(range(len(rows)), names, parse_math=False)
    axes[0].set_ylim(len(rows) - 0.5, -0.5)
    if any(len(fields) > 1 for *_, fields in panels):
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _length(value: float | None) -> float:
    """Returns the length of a bar. A lossless tensor has an infinite SNR, and gets no bar."""
    return value if value is not None and math.isfinite(value) else 0.0
