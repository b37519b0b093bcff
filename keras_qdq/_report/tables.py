"""Formats a table as text or HTML, and imports the plotting library."""

import html
from typing import Any

Column = tuple[list[str], bool]
"""The heading and then the cells, and whether they are aligned to the right."""


def as_text(title: str, columns: list[Column], notes: list[str]) -> str:
    padded = []
    for (heading, *cells), is_right in columns:
        width = max(map(len, [heading, *cells]))
        pad = str.rjust if is_right else str.ljust
        padded.append([pad(cell, width) for cell in (heading, "-" * width, *cells)])
    lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
    return "\n".join([title, "", *lines, *notes])


def as_html(title: str, columns: list[Column], notes: list[str]) -> str:
    def written(cell: str, is_heading: bool, is_right: bool) -> str:
        tag, side = "th" if is_heading else "td", "right" if is_right else "left"
        return f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'

    tagged = [
        [written(cell, n == 0, is_right) for n, cell in enumerate(cells)]
        for cells, is_right in columns
    ]
    head, *body = (f"<tr>{''.join(cells)}</tr>" for cells in zip(*tagged, strict=True))
    first, *rest = (f"<p>{html.escape(line)}</p>" for line in [title, *notes])
    table = f"<table><thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"
    return "\n".join([first, table, *rest])


def pyplot() -> Any:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    return plt


def with_short_numbers(axis: Any) -> None:
    """Labels the horizontal axis with numbers such as 1.5M."""
    from matplotlib.ticker import EngFormatter

    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
