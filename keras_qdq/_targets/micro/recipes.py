"""The recipes for TFLite Micro, which has no table of 16-bit values to fall back on."""

from typing import Any

from keras_qdq._targets.kernels import as_float64, ratio, round_to_float32
from keras_qdq._targets.litert import recipes as litert
from keras_qdq._targets.recipes import Recipe


def function(b: Any, x: Any, *, grid: Any, name: str, **attrs: Any) -> Any:
    is_one_width = x.grid.is_wide == grid.is_wide
    if name == "hard_sigmoid" and is_one_width:
        return _hard_sigmoid(b, x, 6 * as_float64(grid.scale), grid)
    if name == "hard_silu" and is_one_width and grid.is_wide:
        sixfold_scale = round_to_float32(6 / grid.element.quant_max)
        gate = _hard_sigmoid(b, x, sixfold_scale, b.grid(grid.element, ratio(sixfold_scale, 6)))
        return b.multiply(x, gate, grid=grid)
    return litert.function(b, x, grid=grid, name=name, **attrs)


def _hard_sigmoid(b: Any, x: Any, sixfold_scale: Any, grid: Any) -> Any:
    """Computes `relu6(x + 3) / 6`. The division changes the scale, and no code."""
    element, unit = grid.element, 2 ** (grid.element.num_bits - 3)
    three = b.constant([3 * unit], b.grid(element, 1 / unit))  # A coarse scale would cost ADD bits.
    raised = b.add(x, three, grid=b.grid(element, sixfold_scale, grid.zero_point), clamp=(0.0, 6.0))
    return b.multiply(raised, b.constant([1], b.grid(element, 1 / 6)), grid=grid)


RECIPES: dict[str, Recipe] = {"function": function, "softmax": litert.softmax}
