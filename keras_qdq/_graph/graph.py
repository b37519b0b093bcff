"""The types of a graph. They are immutable, so a pass builds a new graph from the old one."""

import dataclasses
import functools
import graphlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from keras_qdq._formats import Grid
from keras_qdq._graph.spilling import digest_of, loaded, spilled

Shape: TypeAlias = tuple[int | None, ...]
_Node = TypeVar("_Node")


class Type(NamedTuple):
    """What is known of a tensor before the graph runs.

    Invariants:
    - A tensor has a grid exactly when it holds integer codes. Its dtype is then the grid's.
    - The rank is always known. A size is None if the caller chooses it, as it does the batch.
    - Only a constant, or the input of a cast or a lookup, has more than one scale.
    """

    dtype: str
    shape: Shape
    grid: Grid | None = None

    def on(self, grid: Grid | None) -> "Type":
        """Returns the type of the same tensor as codes on `grid`, or as floats if that is None."""
        return Type(np.dtype(grid.dtype).name if grid else "float32", self.shape, grid)


class Origin(NamedTuple):
    """The layer that a node comes from, and how that layer is meant to compute."""

    layer: str = ""
    """The path by which the user knows the layer."""
    may_be_integer: bool = True
    """False if the layer has to compute in float, even between two quantizers."""
    is_float_wanted: bool = False
    """Whether a rule or a scheme has asked for float ops here."""
    is_exact: bool = False
    """Whether its float ops are part of an integer op. Reports do not list them as float."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One application of an op.

    Invariants:
    - `op` is in `ops.OPS`, and each shape agrees with the one that the op infers.
    - The data of a node that only moves or selects values has one dtype and one grid.
    - A float op reads no codes. An integer kernel reads only codes, except for a linear op's bias.
    - A graph among the attributes reads nothing from outside but constants.
    """

    op: str
    inputs: tuple["Value", ...]
    types: tuple[Type, ...]
    attrs: dict[str, Any]
    origin: Origin
    depth: int = dataclasses.field(init=False)
    """The number of nodes before this node on the longest path that leads to it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "depth", max((x.node.depth + 1 for x in self.inputs), default=0))

    @property
    def outputs(self) -> list["Value"]:
        return [Value(self, index) for index in range(len(self.types))]

    @property
    def output(self) -> "Value":
        return Value(self, 0)

    @property
    def grid(self) -> Grid | None:
        """The grid of the first output."""
        return self.types[0].grid

    @functools.cached_property
    def digest(self) -> bytes:
        """A hash of a constant's data."""
        return digest_of(self.attrs["data"])


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class Value:
    """One output of a node. Constants and a graph's inputs are nodes too, with no inputs."""

    node: Node
    index: int = 0

    @property
    def type(self) -> Type:
        return self.node.types[self.index]

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def grid(self) -> Any:
        """The `Grid` of a tensor of codes, and None for any other tensor."""
        return self.type.grid

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def data(self) -> Any:
        """The array of a constant, and None for any other tensor."""
        return loaded(self.node.attrs.get("data"))

    @property
    def packed_bits(self) -> int | None:
        """The bits per value of a constant that is packed in the file, and otherwise None."""
        return self.node.attrs.get("packed_bits")

    @property
    def is_packed(self) -> bool:
        return bool(self.packed_bits)

    @property
    def is_grouped(self) -> bool:
        """Whether the value is a weight with one scale for each group of its codes."""
        return bool(self.grid and self.grid.format.group_size)

    @property
    def is_zero(self) -> bool:
        """Whether the value is a constant whose real values are all 0."""
        zero = self.grid.zero_point if self.grid else np.zeros(())
        return self.data is not None and not zero.ndim and bool(np.all(self.data == zero))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A function from inputs to outputs.

    A graph consists of the nodes that its outputs depend on, so it has no dead code.
    """

    inputs: list[Value]
    outputs: list[Value]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The nodes in an order in which they can run. Long branches go first, to save memory."""

        def deepest_first(node: Node) -> list[Value]:
            return sorted(node.inputs, key=lambda x: -x.node.depth)

        return nodes_behind(self.outputs, lambda value: value.node, deepest_first)

    @property
    def operations(self) -> list[Node]:
        """The nodes that are neither inputs nor constants."""
        return [node for node in self.nodes if node.op not in ("input", "constant")]

    def all_operations(self) -> Iterator[Node]:
        """Yields the graph's operations, including those inside its loops."""
        for node in self.operations:
            for graph in (value for value in node.attrs.values() if isinstance(value, Graph)):
                yield from graph.all_operations()
            yield node

    def __str__(self) -> str:
        names = {x: f"%{number}" for number, x in enumerate(self.inputs)}
        lines = [f"graph({', '.join(_declared(x, names) for x in self.inputs)}):"]
        for node in self.operations:
            arguments = [names.get(x) or _attribute(x.data, x.grid) for x in node.inputs]
            arguments += [f"{name}={_attribute(value)}" for name, value in node.attrs.items()]
            names |= {y: f"%{len(names) + n}" for n, y in enumerate(node.outputs)}
            results = ", ".join(_declared(y, names) for y in node.outputs)
            lines.append(f"{results} = {node.op}({', '.join(arguments)})  # {node.origin.layer}")
        lines.append(f"return {', '.join(names.get(y, 'a constant') for y in self.outputs)}")
        return "\n".join(lines).replace("\n", "\n  ")


def graph_input(type: Type) -> Value:
    return Node("input", (), (type,), {}, Origin()).output


def constant(data: Any, grid: Grid | None = None, **attrs: Any) -> Value:
    """Makes a constant. Its attributes may be `packed_bits`, and a `role` such as "kernel"."""
    data = np.asarray(data, grid.dtype if grid else None)
    type = Type(data.dtype.name, data.shape, grid)
    return Node("constant", (), (type,), {"data": spilled(data), **attrs}, Origin()).output


def nodes_behind(
    outputs: Iterable[Any],
    producer_of: Callable[[Any], _Node | None],
    inputs_of: Callable[[_Node], Iterable[Any]],
    key_of: Callable[[_Node], Hashable] = id,
) -> list[_Node]:
    """Returns the nodes that `outputs` depend on, in topological order.

    The callbacks adapt it to a graph of any kind. It uses no recursion.
    """
    ordered: list[_Node] = []
    is_finished: dict[Hashable, bool] = {}
    stack: list[tuple[_Node | None, Iterator[Any]]] = [(None, iter(outputs))]
    while stack:
        node, pending = stack[-1]
        if (tensor := next(pending, None)) is None:
            stack.pop()
            if node is not None:
                is_finished[key_of(node)] = True
                ordered.append(node)
        elif (parent := producer_of(tensor)) is not None:
            if (key := key_of(parent)) not in is_finished:
                is_finished[key] = False
                stack.append((parent, iter(inputs_of(parent))))
            elif not is_finished[key]:
                raise graphlib.CycleError
    return ordered


def _declared(value: Value, names: dict[Value, str]) -> str:
    return f"{names[value]}: {_described(*value.type)}"


def _described(dtype: str, shape: Shape, grid: Grid | None) -> str:
    text = f"{dtype}[{', '.join('?' if size is None else str(size) for size in shape)}]"
    if grid is None or grid.scale.ndim:
        return text + (f"<{grid.scale.size} scales>" if grid else "")
    return f"{text}<{grid.scale:.3g}, {grid.zero_point}>"


def _attribute(value: Any, grid: Grid | None = None) -> str:
    if not isinstance(value, np.ndarray):
        return "..." if callable(value) else f"{value}" + "\n" * isinstance(value, Graph)
    is_short = value.size <= 6 and grid is None
    return str(value.tolist()) if is_short else _described(value.dtype.name, value.shape, grid)
