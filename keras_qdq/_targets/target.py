"""The facts that every target states, and the objections that follow from them."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from keras_qdq._formats import Format, Grid, IntType
from keras_qdq._graph import Graph, Kind, Node, Rules
from keras_qdq._schemes import Role
from keras_qdq._targets.kernels import Kernels
from keras_qdq._targets.recipes import Recipe

Sizes: TypeAlias = Sequence[int]
FEW_KEYS = 32
"""In attention, steps of 1/256 leave 36 dB at 32 keys, and 6 dB less for each doubling."""
NARROW = "give the layer 8 bits with Rule(name, 'int8')"
_OR_SAVED_MODEL = "or export with format='saved_model'"


class Unsupported(Exception):
    """A target can't compute a node. The problem completes "Layer 'name'", and names a cure."""

    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(f"Layer {node.origin.layer!r} {problem}")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Target(abc.ABC):
    """A runtime, as data. The defaults are what integer runtimes have in common."""

    name: str
    runtime: str
    """Its name in messages."""
    format: str
    """The format of its files."""
    backend: str
    """The module in `_export` that writes and runs those files."""

    kernels: Kernels | None
    """Its integer arithmetic, or None if that is not known."""
    cpu: str | None = None
    """The kind of CPU on which the runtime has that arithmetic, if it differs on other kinds."""
    recipes: Mapping[str, Recipe]
    """For each integer op that it has no fitting kernel for, the ops that stand in."""
    early_rules: Rules = ()
    """The rules that apply before the recipes do."""
    rules: Rules
    """The rules that apply after the recipes, and write each node with ops that it has."""
    late_rules: Rules = ()
    """The rules that apply once the result of those has been simplified."""
    finish: Callable[[Graph, bool], Graph]
    """The last step before the writer. It also gets whether the ports are to be integers."""
    unlisted_kinds: tuple[Kind, ...] = (Kind.CONVERSION, Kind.STRUCTURE)
    """The kinds of ops that reports never list as float ops."""

    has_integer_moves: bool = True
    """Whether its files pool, resize and join codes. Other files say all of that in floats."""
    has_fixed_shapes: bool = False
    """Whether it plans its memory ahead, and so takes no free size."""
    needs_integers: bool = False
    """Whether each layer must be integer throughout, unless a rule keeps it float throughout."""
    has_firmware: bool = False
    """Whether its files can be written as C source."""
    has_float_layers: bool = True
    """Whether a rule may keep a layer in float."""
    npu: str | None = None
    """The accelerator for which its files are compiled, unless the user names another."""
    input_types: tuple[str, ...] | None = None
    """The dtypes that a model's inputs may have, if there is a limit."""
    most_classes: float = math.inf
    """The longest softmax that it can compute at 8 bits."""
    missing_at_16_bits: tuple[str, ...] = ()
    """The integer ops that it has only at 8 bits, and that no rule works around."""

    activation_bits: tuple[int, ...] = (8, 16)
    """The widths of activations. Each needs all of its integers, and one scale per tensor."""
    zero_point_bits: tuple[int, ...] = (8, 16)
    """The widths at which a tensor between layers may have a zero point."""
    round_mode: str = "HALF_TO_EVEN"
    widest_kernel: IntType | None = None
    """The type that every kernel's integers must fit into, if there is one."""
    dynamic_activations: IntType | None = None
    """The type to which it rounds inputs at run time, if the file has no say in that."""
    dynamic_products: tuple[str, ...] = ()
    """The linear ops that round their input at run time. Others are faster on float weights."""
    narrow_sum_products: tuple[str, ...] = ()
    """The linear ops with a faster kernel for 16-bit inputs, which sums in 32 bits, not 64."""
    multiplies_symmetric_faster: bool = False
    """Whether a product of two activations is slow if the second has a zero point."""
    most_keys_at_fixed_steps: int = FEW_KEYS
    """Up to this many keys, attention's probabilities have 8 bits and the range from 0 to 1."""
    most_keys_at_8_bits: float = FEW_KEYS
    """Up to this many keys the probabilities get a range of their own, and beyond it 16 bits."""

    group_scale_bytes: int = 4
    """What the scale of each group of weights takes in a file."""

    gain: IntType = IntType(-127, 127, symmetric=True)  # noqa: RUF009
    """The type for a layer with one weight per channel. It holds that weight exactly."""
    bias: IntType = IntType(-(2**31) + 1, 2**31 - 1, symmetric=True)  # noqa: RUF009
    largest_bias: float = 2.0**30
    """The largest code of a bias. It leaves half of the accumulator for the products."""

    @abc.abstractmethod
    def has(self, op: str, dtype: str | None = None) -> bool:
        """Returns whether its files have a counterpart for an op of the graph."""

    @abc.abstractmethod
    def name_of(self, node: Node) -> str:
        """Returns the name that the op of `node` has in a file."""

    @abc.abstractmethod
    def lacks(self, node: Node) -> str | None:
        """Names what the runtime would need for `node` and does not have, as in "the op TILE"."""

    def why_not_exact(self, op: str, element: IntType) -> str | None:
        """Completes "The runtime", if an op's results are not known to the bit."""
        return None

    def element_for(self, asked: IntType, role: Role | None) -> IntType:
        """Returns the integers that an activation gets, given those that its scheme asks for."""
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
        """Returns whether attention's softmax gets the range of its data, and not 0 to 1."""
        return self.most_keys_at_fixed_steps < _keys(role) <= self.most_keys_at_8_bits

    @abc.abstractmethod
    def packs(self, product: str | None, shape: Sizes, weights: IntType, x: IntType) -> bool:
        """Returns whether an integer layer with weights of `shape` stores several in a byte."""

    def packs_for_floats(
        self, product: str | None, shape: Sizes, weights: Format, is_dynamic: bool
    ) -> bool:
        """Returns the same for 4-bit weights of a layer whose activations are float."""
        return True

    def packed_bits(self, product: str | None, shape: Sizes, weights: Format) -> int:
        """Returns what each weight takes, where it packs them."""
        return 4

    def multiplies_pointwise(self, shape: Sizes, weights: IntType, x: IntType) -> bool:
        """Returns whether a 1x1 convolution in these formats is faster as a dense layer."""
        return False

    def dynamic_format(
        self, product: str, shape: Sizes, weights: Format, wanted: IntType
    ) -> Format | None:
        """Returns the format of a dynamic input, with a row for each range; or None for floats."""
        return Format(wanted, axis=0) if product in self.dynamic_products else None

    def fixed_range(self, element: IntType, *, has_negatives: bool) -> tuple[float, float]:
        """Returns the range that its sigmoid and softmax write, or else that of its tanh."""
        half = 2 ** (element.num_bits - 1)
        if has_negatives or element.symmetric:
            return element.quant_min / half, element.quant_max / half
        return 0.0, (element.quant_max - element.quant_min) / (2 * half)

    def bias_grid(self, inputs: Grid, kernel: Grid) -> Grid:
        """Returns the grid of the accumulator, with steps of `input scale * kernel scale`."""
        axis = -1 if kernel.format.per_channel else None
        return Grid.of(Format(self.bias, axis), inputs.scale * kernel.scale)

    def objection_to_sizes(self, inputs: Sequence[Any]) -> str | None:
        """Returns a sentence about the first input that has a free size, if that matters."""
        for x in inputs if self.has_fixed_shapes else ():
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
            widths = " or ".join(", ".join(map(str, self.activation_bits)).rsplit(", ", 1))
            cure = f"Use {widths} bits with the full range, as the scheme 'w4a8' does"
            if element.num_bits < min(self.activation_bits) and not element.is_narrow:
                cure = f"The target 'c' has them: export to a .c file. Else u{cure[1:]}"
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
        """`lowest` is the least of the kernel's codes."""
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
