"""The report as bar charts."""

import math
from typing import Any

from keras_qdq._report.layer_report import LayerReport

# Each panel's title, the factor on its values, and its fields with their labels.
_PANELS: list[tuple[str, float, dict[str, str | None]]] = [
    ("Harm: output error (%)", 100, {"harm": None}),
    ("Signal to noise (dB)", 1, {"weight_snr_db": "weights", "snr_db": "output"}),
    ("Clipped (%)", 100, {"clipped": None}),
    ("Size (bytes)", 1, {"size_bytes": None}),
]


def plot_rows(rows: list[LayerReport]) -> Any:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error

    panels = [
        (title, factor, fields)
        for title, factor, fields in _PANELS
        if any(getattr(row, field) is not None for row in rows for field in fields)
    ]
    size = (2 + 2.2 * len(panels), 1.2 + 0.28 * len(rows))
    figure, (axes,) = plt.subplots(
        1, len(panels), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for axis, (title, factor, fields) in zip(axes, panels, strict=True):
        height = 0.8 / len(fields)
        for n, (field, label) in enumerate(fields.items()):
            positions = [i - 0.4 + (n + 0.5) * height for i in range(len(rows))]
            lengths = [_length(getattr(row, field)) * factor for row in rows]
            axis.barh(positions, lengths, height, label=label, color=f"C{n + 1 if label else 0}")
        axis.set_title(title, fontsize="medium")
        # A trace of a percent should not fill its panel.
        axis.set_xlim(min(0, axis.dataLim.x0), max(1, axis.dataLim.x1 * 1.05))
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_yticks(range(len(rows)), [row.name for row in rows], parse_math=False)
    axes[0].set_ylim(len(rows) - 0.5, -0.5)
    if any(len(fields) > 1 for *_, fields in panels):
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _length(value: float | None) -> float:
    """A lossless tensor has an infinite ratio, and gets no bar."""
    return value if value is not None and math.isfinite(value) else 0.0
