"""The report as data, and its text and HTML."""

import dataclasses
import html
import math
from collections.abc import Callable
from typing import Any

from keras_qdq._report.layer_report import LayerReport
from keras_qdq._report.plot import plot_rows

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


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `report` returns. Print it, show it in a notebook, or call `plot`."""

    model_name: str
    rows: list[LayerReport]
    """With data, the most harmful layer comes first. Without, they are in the model's order."""
    float_layers: dict[str, str]
    """The path of each layer that stays in float, and why."""
    unranged: list[str]
    """The layers that have seen no data, and so pass their output through."""
    samples: int = 0
    output_error: float | None = None
    """The relative error of the model's output with all layers quantized."""
    findings: list[str] = dataclasses.field(default_factory=list)
    """The ways in which rounding ruins the model, each with its cause and a cure."""
    quantized_share: float = 1.0
    """How much of the model's kernels, tables and other matrices is rounded, from 0 to 1."""

    @property
    def size_bytes(self) -> int:
        return sum(row.size_bytes for row in self.rows)

    def plot(self, top: int = 20) -> Any:
        """Draws the first `top` rows as bar charts, and returns the matplotlib figure."""
        return plot_rows(self.rows[:top])

    def __repr__(self) -> str:
        columns = []
        for cells, is_right in self._columns():
            width = max(map(len, cells))
            cells.insert(1, "-" * width)
            columns.append([cell.rjust(width) if is_right else cell.ljust(width) for cell in cells])
        lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
        return "\n".join([self._title(), "", *lines, *self._notes()])

    def _repr_html_(self) -> str:
        columns = [
            [
                f'<{tag} style="text-align: {"right" if is_right else "left"}">'
                f"{html.escape(cell)}</{tag}>"
                for tag, cell in zip(["th"] + ["td"] * len(self.rows), cells, strict=True)
            ]
            for cells, is_right in self._columns()
        ]
        head, *body = (f"<tr>{''.join(cells)}</tr>" for cells in zip(*columns, strict=True))
        title, *notes = (f"<p>{html.escape(line)}</p>" for line in [self._title(), *self._notes()])
        table = f"<table><thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"
        return "\n".join([title, table, *notes])

    def _columns(self) -> list[tuple[list[str], bool]]:
        """Each column that has anything in it, heading first."""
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
        title += (
            f" {math.floor(self.quantized_share * 1000) / 1000:.1%} of its matrices are quantized."
        )
        if self.output_error is None:
            return title
        return (
            f"{title} On {self.samples} samples, its output is {self.output_error:.2%} off float."
        )

    def _notes(self) -> list[str]:
        notes = [f"{path} stays in float: {reason}" for path, reason in self.float_layers.items()]
        if any(row.is_estimate for row in self.rows):
            notes.append("~ marks an estimate. `quick=False` measures each layer.")
        if self.unranged:
            notes.append(f"No range yet, so calibrate or train first: {', '.join(self.unranged)}")
        return notes + self.findings
