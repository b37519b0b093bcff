"""The facts that every target states, and the objections that follow from them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from keras_qdq._formats import Format, Grid, IntType
from keras_qdq._schemes import Role
from keras_qdq._targets.arithmetic.kernels import Kernel, Kernels

FEW_KEYS = 32
"""In attention, steps of 1/256 leave 36 dB at 32 keys, and 6 dB less for each doubling."""
_OR_SAVED_MODEL = "or export with format='saved_model'"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """The defaults are what integer runtimes have in common."""

    name: str
    runtime: str
    """Its name in messages."""
    format: str
    """That of its files."""
    kernels: Kernels | None
    """None if its arithmetic is not known."""
    is_microcontroller: bool = False
    """Then shapes are static, and a layer is either integer throughout or float throughout."""
    lacks: frozenset[tuple[Kernel, int]] = frozenset()
    """The kernels that it does not have, each with the bits of its activations."""
    keeps_transposed: bool = True
    """If not, a transposed convolution becomes a plain one with a channel for each phase."""
    has_loops: bool = True
    """If not, a recurrence over a whole sequence is unrolled."""

    activation_bits: tuple[int, ...] = (8, 16)
    """Each with all of its integers, and with one scale per tensor."""
    zero_point_bits: tuple[int, ...] = (8, 16)
    """The widths at which a tensor between layers may have a zero point."""
    round_mode: str = "HALF_TO_EVEN"
    widest_kernel: IntType | None = None
    """The type that every kernel's integers must fit into, if there is one."""
    dynamic_activations: IntType | None = None
    """The type to which it rounds inputs at run time, if the file has no say in that."""
    dynamic_products: tuple[str, ...] = ()
    """Those that round their input at run time. The others run faster on dequantized weights."""
    narrow_sum_products: tuple[str, ...] = ()
    """Those with a faster kernel for 16-bit inputs, which sums in 32 bits and not in 64."""
    multiplies_symmetric_faster: bool = False
    """Whether a product of two activations is slow if the second has a zero point."""
    most_keys_at_fixed_steps: int = FEW_KEYS
    """Up to here attention's probabilities have 8 bits, and the range from 0 to 1."""
    most_keys_at_8_bits: float = FEW_KEYS
    """Up to here the probabilities get a range of their own, and beyond it 16 bits."""

    gain: IntType = IntType(-127, 127, symmetric=True)  # noqa: RUF009
    """For a layer with one weight per channel, which this holds exactly whatever the scheme."""
    bias: IntType = IntType(-(2**31) + 1, 2**31 - 1, symmetric=True)  # noqa: RUF009
    largest_bias: float = 2.0**30
    """In steps. It leaves half of the accumulator for the products."""

    def element_for(self, asked: IntType, role: Role | None) -> IntType:
        """The integers that an activation gets here, if its scheme has `asked` for these."""
        kind, bits = role and role.kind, asked.num_bits
        if kind in ("cell", "state"):
            bits = max(self.activation_bits)
        elif kind == "probabilities" and _keys(role) > self.most_keys_at_8_bits:
            bits = 16
        if bits != asked.num_bits:
            return IntType.of_width(bits, symmetric=True, power_of_two=asked.power_of_two)
        is_faster = self.multiplies_symmetric_faster and _keys(role) <= self.most_keys_at_8_bits
        if not self.zero_point_bits or (kind == "second_factor" and is_faster):
            return dataclasses.replace(asked, symmetric=True)
        return asked

    def observes_probabilities(self, role: Role | None) -> bool:
        """Whether attention's softmax gets the range of its data, and not the one from 0 to 1."""
        return self.most_keys_at_fixed_steps < _keys(role) <= self.most_keys_at_8_bits

    def function_op(self, function: str, x: IntType, y: IntType) -> str | None:
        """The op for a `Row.function` between these types. With none, the file holds a table."""
        return None

    def packs(self, product: str, shape: Sequence[int], weights: IntType, x: IntType) -> bool:
        """Whether an integer layer with a kernel of `shape` stores two weights in a byte."""
        return False

    def multiplies_pointwise(self, shape: Sequence[int], weights: IntType, x: IntType) -> bool:
        """Whether a 1x1 convolution in these formats is faster as a dense layer."""
        return False

    def dynamic_format(
        self, product: str, shape: Sequence[int], weights: Format, wanted: IntType
    ) -> Format | None:
        """That of an input, as a matrix with a row for each range. None if it stays float."""
        return Format(wanted, axis=0) if product in self.dynamic_products else None

    def convolves_dense(self, weights: Format, x: IntType) -> bool:
        """Whether a dense layer in these formats has to be a 1x1 convolution."""
        return False

    def fixed_range(self, element: IntType, *, has_negatives: bool) -> tuple[float, float]:
        """The range that its sigmoid and softmax write, or with `has_negatives` its tanh."""
        half = 2 ** (element.num_bits - 1)
        if has_negatives or element.symmetric:
            return element.quant_min / half, element.quant_max / half
        return 0.0, (element.quant_max - element.quant_min) / (2 * half)

    def bias_grid(self, inputs: Grid, kernel: Grid) -> Grid:
        """That of the accumulator, with steps of `input scale * kernel scale`."""
        axis = -1 if kernel.format.per_channel else None
        return Grid.of(Format(self.bias, axis), inputs.scale * kernel.scale)

    def objection_to_sizes(self, inputs: Sequence[Any]) -> str | None:
        """A sentence about the first of a model's inputs that has a free size, if that matters."""
        for x in inputs if self.is_microcontroller else ():
            if None in x.shape[1:]:
                return (
                    f"Input {x.name!r} has the shape {x.shape}, and {self.runtime} plans its "
                    "memory for fixed sizes. Give `keras.Input` a size for each axis but the batch."
                )
        return None

    # Each objection completes the sentence "Layer 'name' has", and ends with the cure.

    def objection_to_activations(self, fmt: Format, otherwise: str = _OR_SAVED_MODEL) -> str | None:
        element = fmt.element
        if fmt.per_channel:
            lack, cure = "per-channel activations", "Use one range per tensor"
        elif element.is_narrow or element.num_bits not in self.activation_bits:
            lack = f"{element.num_bits}-bit{' narrow-range' * element.is_narrow} activations"
            widths = " or ".join(map(str, self.activation_bits))
            cure = f"Use {widths} bits with the full range, as the scheme 'w4a8' does"
        elif element.round_mode != self.round_mode:
            lack, cure = f"round_mode={element.round_mode!r}", f"Use {self.round_mode!r}"
        else:
            return None
        return f"{lack}, which {self.runtime} does not have. {cure}, {otherwise}."

    def objection_to_zero_point(self, element: IntType) -> str | None:
        if (bits := 8 * element.dtype().itemsize) in self.zero_point_bits:
            return None
        scheme = "w8a16" if bits == 16 else "int8-symmetric"
        return (
            f"{bits}-bit values with a zero point, which {self.runtime} does not have. "
            f"Make them symmetric, as the scheme {scheme!r} does."
        )

    def objection_to_groups(self, fmt: Format, is_dynamic: bool) -> str | None:
        return None

    def objection_to_kernel(
        self, element: IntType, lowest: int, otherwise: str = _OR_SAVED_MODEL
    ) -> str | None:
        """`lowest` is the least of its codes."""
        if (widest := self.widest_kernel) is None:
            return None
        if element.num_bits > widest.num_bits or (widest.symmetric and not element.symmetric):
            return (
                f"{element.num_bits}-bit weights{'' if element.symmetric else ' with a zero point'}"
                f", which {self.runtime} does not have. Use symmetric weights of at most "
                f"{widest.num_bits} bits, {otherwise}."
            )
        if lowest < widest.quant_min:
            return (
                f"weights of {lowest}, and {self.runtime}'s kernels take only {widest.quant_min} "
                f"to {widest.quant_max}. Quantize with QuantSpec({widest.num_bits}, "
                "symmetric=True, narrow_range=True), as the scheme 'int8' does, and carry the "
                "training over with `keras_qdq.copy_weights`."
            )
        return None


def _keys(role: Role | None) -> float:
    return math.inf if role is None or role.keys is None else role.keys
