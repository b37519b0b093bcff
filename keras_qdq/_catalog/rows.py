"""`Row`, a layer's traits: the facts about one kind of layer that quantization needs."""

import dataclasses
import enum
import math
import numbers
from collections.abc import Mapping
from typing import Any

import keras

from keras_qdq._catalog.views import VIEWS, View
from keras_qdq.ops._types import Clamp

CLAMPS: dict[str | None, Clamp] = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0)}
"""The functions that an integer kernel can apply to its own result."""
DOMAINS = dict.fromkeys(("arcsin", "arccos", "arctanh", "erfinv"), (-1.0, 1.0))
"""The functions whose inputs may be rounded out of their domain, since it does not end at 0."""
DOMAINS |= {"arccosh": (1.0, math.inf), "log1p": (-1.0, math.inf)}


class Range(enum.StrEnum):
    """Where the range of an output comes from."""

    OWN = "own"  # It is observed.
    OPERANDS = "operands"  # It is shared with the inputs.
    UNIT = "unit"  # It is fixed, from 0 to 1.
    SIGNED_UNIT = "signed_unit"  # It is fixed, from -1 to 1.
    WEIGHT = "weight"  # The output is made of a weight's values.
    UNTOUCHED = "untouched"  # In inference the layer returns its input.


@dataclasses.dataclass(frozen=True)
class Row:
    """The traits of one kind of layer.

    Each wrapper saves its `Row`. So a field must keep its meaning, and a new field needs a default.
    """

    range: Range = Range.OWN
    weights: Mapping[str, int | None] = dataclasses.field(default_factory=dict)
    """The attributes that hold weights to round, each with its output-channel axis."""
    linear: str | None = None
    """The name of a linear layer's `View`, through which batch norm folds and the bias rounds."""
    function: str | None = None
    """The name of the function that the layer applies to each element, if that is all it does."""
    absorbs_clamp: bool = False
    """A ReLU that follows the layer is fused into it."""
    makes_values: bool = False
    """With `Range.OPERANDS`: the layer's results fall between the points of the grid."""
    has_ties: bool = False
    """Results often lie exactly halfway between grid points, where the target's rule decides."""
    has_pole: bool = False
    """The function is infinite at 0 or at the ends of its domain. No input may round to there."""
    is_discrete: bool = False
    """The function jumps, as `floor` does. Its output's grid holds whole numbers exactly."""
    is_steep_at_zero: bool = False
    """The derivative is infinite at 0, so an input of 0 gets no gradient."""
    reads_first_only: bool = False
    """The layer reads only the shapes of the tensors after its first argument."""
    reads_sizes_only: bool = False
    """The layer reads only the shapes of its inputs."""
    reads_ids: bool = False
    """The layer's input holds indices, even if they are floats."""
    takes_constants: bool = False
    """The layer accepts constant arrays among its operands, as every operation does."""
    fills: bool = False
    """The layer writes the numbers among its arguments into its output, as padding does."""
    slices: bool = False
    """The layer returns a part of its input, which may deserve a narrower range than the whole."""
    is_operand: bool = False
    """With `Range.WEIGHT`: the layer returns the whole weight, as an operand for arithmetic."""

    @property
    def view(self) -> type[View] | None:
        return VIEWS[self.linear] if self.linear else None

    @property
    def clamp(self) -> Clamp | None:
        return CLAMPS.get(self.function)

    @property
    def is_inert(self) -> bool:
        return self.range is Range.UNTOUCHED

    @property
    def is_softmax(self) -> bool:
        return self.range is Range.UNIT and self.function is None

    @property
    def inherits_range(self) -> bool:
        return self.range in (Range.OPERANDS, Range.UNTOUCHED)

    def operands(self, args: Any, kwargs: Mapping[str, Any]) -> list[keras.KerasTensor]:
        """Returns the symbolic arguments of a call to quantize, without masks and indices."""
        if self.range is Range.WEIGHT or self.reads_sizes_only:
            return []
        if self.view or self.is_inert or self.reads_first_only:
            return [args[0]] if isinstance(args[0], keras.KerasTensor) else []
        given = keras.tree.flatten([args, [v for k, v in kwargs.items() if not k.endswith("mask")]])
        return [v for v in given if isinstance(v, keras.KerasTensor) and is_float(v)]

    def only_moves(self, args: Any, kwargs: Mapping[str, Any]) -> bool:
        """Whether each value in a call's output is either 0 or a value of one of its operands."""
        return self.inherits_range and not (self.makes_values or self.fill_values(args, kwargs))

    def fill_values(self, args: Any, kwargs: Mapping[str, Any]) -> list[float]:
        """Returns the nonzero numbers that a call writes among the values of its input."""
        given = [*args, *kwargs.values()] if self.fills else []
        return [float(v) for v in given if isinstance(v, numbers.Real) and v != 0]


COMPUTES = Row()
MOVES = Row(Range.OPERANDS)
INERT = Row(Range.UNTOUCHED)


def is_float(value: Any) -> bool:
    return hasattr(value, "dtype") and keras.backend.is_float_dtype(value.dtype)
