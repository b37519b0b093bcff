"""Folded and rounded weights that many batches of inference share."""

import contextvars
from typing import Any

prepared_weights: contextvars.ContextVar[dict[Any, Any] | None] = contextvars.ContextVar(
    "prepared_weights", default=None
)
"""Those of a linear step go by its link, and any other by its quantizer."""


def prepared(key: Any) -> Any:
    """None unless a step of `predict` or `evaluate` is running."""
    return (prepared_weights.get() or {}).get(key)
