"""The facts that every target states, and its reasons for refusing a format or a model."""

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
"""The most attention keys for which probabilities can have a quantization step of 1/256.

That step leaves a signal-to-noise ratio of 36 dB at 32 keys, and 6 dB less for each doubling.
"""
NARROW = "give the layer 8 bits with Rule(name, 'int8')"
_OR_SAVED_MODEL = "or export with format='saved_model'"


class Unsupported(Exception):
    """Raised when a target can't compute a node.

    `problem` completes a sentence that starts with "Layer 'name'", and then names a cure.
    """

    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(f"Layer {node.origin.layer!r} {problem}")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Target(abc.ABC):
    """A runtime, as data. The defaults are what integer runtimes have in common."""

    name: str
    runtime: str
    """The runtime's name in messages."""
    format: str
    """The format of the runtime's files."""
    backend: str
    """The module in `_export` that writes and runs those files."""

    kernels: Kernels | None
    """The runtime's integer arithmetic, or None if that is not known."""
    cpu: str | None = None
    """The kind of CPU on which the runtime has that arithmetic, if it differs on other kinds."""
    recipes: Mapping[str, Recipe]
    """The integer recipe for each op that the runtime has no suitable integer kernel for."""
    early_rules: Rules = ()
    """The rules that apply before the recipes do."""
    rules: Rules
    """The rules that apply after the recipes, and rewrite each node with the runtime's ops."""
    late_rules: Rules = ()
    """The rules that apply once the result of `rules` has been simplified."""
    finish: Callable[[Graph, bool], Graph]
    """The last pass before the writer. Its flag says whether inputs and outputs are integers."""
    unlisted_kinds: tuple[Kind, ...] = (Kind.CONVERSION, Kind.STRUCTURE)
    """The kinds of ops that reports never list as float ops."""

    has_integer_moves: bool = True
    """Whether pooling, resizing and joining work on codes in the file, and not on floats."""
    has_fixed_shapes: bool = False
    """Whether the runtime plans its memory ahead, and so takes no free size."""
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
    """The most classes in a softmax that the runtime can compute at 8 bits."""
    missing_at_16_bits: tuple[str, ...] = ()
    """The integer ops that the runtime has only at 8 bits, and that no rule works around."""

    activation_bits: tuple[int, ...] = (8, 16)
    """The allowed widths of activations. They must be full-range, with one scale per tensor."""
    zero_point_bits: tuple[int, ...] = (8, 16)
    """The widths at which a tensor between layers may have a zero point."""
    round_mode: str = "HALF_TO_EVEN"
    widest_kernel: IntType | None = None
    """The type that the integers of all weights must fit into, if there is a limit."""
    dynamic_activations: IntType | None = None
    """The type to which the runtime rounds dynamic inputs, if the file can't choose it."""
    dynamic_products: tuple[str, ...] = ()
    """The linear ops that round their input at run time. Others are faster on float weights."""
    narrow_sum_products: tuple[str, ...] = ()
    """The linear ops with a faster runtime kernel for 16-bit inputs, which sums in 32 bits."""
    multiplies_symmetric_faster: bool = False
    """Whether a product of two activations is slow if the second has a zero point."""
    most_keys_at_fixed_steps: int = FEW_KEYS
    """Up to this many keys, attention's probabilities have 8 bits and the range from 0 to 1."""
    most_keys_at_8_bits: float = FEW_KEYS
    """Up to this many keys, the probabilities have 8 bits and an observed range. More need 16."""

    group_scale_bytes: int = 4
    """The bytes that the scale of each group of weights takes in a file."""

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
        """Names what the runtime lacks for `node`, as in "the op TILE", or returns None."""

    def why_not_exact(self, op: str, element: IntType) -> str | None:
        """Returns why an op is not bit-exact, as words that follow "The runtime"; or None."""
        return None

    def element_for(self, asked: IntType, role: Role | None) -> IntType:
        """Returns the integer type of an activation, given the type that its scheme asks for."""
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
        """Returns whether a layer with float activations stores 4-bit weights packed."""
        return True

    def packed_bits(self, product: str | None, shape: Sizes, weights: Format) -> int:
        """Returns the bits that each packed weight takes in a file."""
        return 4

    def multiplies_pointwise(self, shape: Sizes, weights: IntType, x: IntType) -> bool:
        """Returns whether a 1x1 convolution in these formats is faster as a dense layer."""
        return False

    def dynamic_format(
        self, product: str, shape: Sizes, weights: Format, wanted: IntType
    ) -> Format | None:
        """Returns the format of a dynamic input, with one range per row; or None for floats."""
        return Format(wanted, axis=0) if product in self.dynamic_products else None

    def fixed_range(self, element: IntType, *, has_negatives: bool) -> tuple[float, float]:
        """Returns the output range of tanh if `has_negatives`, and else of sigmoid and softmax."""
        half = 2 ** (element.num_bits - 1)
        if has_negatives or element.symmetric:
            return element.quant_min / half, element.quant_max / half
        return 0.0, (element.quant_max - element.quant_min) / (2 * half)

    def bias_grid(self, inputs: Grid, kernel: Grid) -> Grid:
        """Returns the grid of the accumulator, whose scale is `input scale * weight scale`."""
        axis = -1 if kernel.format.per_channel else None
        return Grid.of(Format(self.bias, axis), inputs.scale * kernel.scale)

    def objection_to_sizes(self, inputs: Sequence[Any]) -> str | None:
        """Returns an error message about the first input with a free size, if that is refused."""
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
                cure = f"The target 'c' has them: export to a .c file. Otherwise u{cure[1:]}"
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
        """Returns why the runtime can't take weights whose least integer is `lowest`, or None."""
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
