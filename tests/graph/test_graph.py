"""The graph's types and passes, on graphs that are built by hand."""

import graph_invariants
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_qdq._formats import Format, Grid, IntType
from keras_qdq._graph import OPS, Builder, Graph, Node, Origin, Type, constant, graph_input
from keras_qdq._graph.passes import find_integer_ops, simplify
from keras_qdq._targets import get_target

B = Builder(Origin("head"))
FINE, COARSE = (Grid.of(Format(IntType.of_width(8)), scale, 3) for scale in (0.125, 0.5))


def floats(*shape):
    return graph_input(Type("float32", shape))


def rounded(x, grid=FINE):
    return B.dequantize(B.quantize(x, grid=grid))


def ops_in(graph):
    return [node.op for node in graph.nodes if node.inputs]


def evaluated(graph, *inputs):
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.operations:
        arguments = (values.get(x, x.data) for x in node.inputs)
        values[node.output] = OPS[node.op].evaluate(*arguments, **node.attrs)
    return [values[y] for y in graph.outputs]


def test_a_graph_prints_one_line_for_each_node():
    x = floats(None, 4)
    kernel = constant(np.ones((2, 4)), Grid.of(Format(IntType.of_width(8), 0), [1, 2]))
    y = B.dense(rounded(x), kernel, constant(np.float32([0.5, 1])), clamp=(0, 6))
    assert str(find_integer_ops(Graph([x], [rounded(y, COARSE)]), get_target("litert"))) == (
        """graph(%0: float32[?, 4]):
  %1: int8[?, 4]<0.125, 3> = quantize(%0)  # head
  %2: int8[?, 2]<0.5, 3> = dense(%1, int8[2, 4]<2 scales>, [0.5, 1.0], clamp=(0, 6))  # head
  %3: float32[?, 2] = dequantize(%2)  # head
  return %3"""
    )


def test_what_no_output_reads_is_not_in_the_graph_and_equal_nodes_merge():
    x = floats(3)
    B.exp(x)
    assert ops_in(simplify(Graph([x], [B.add(B.sin(x), B.sin(x))]))) == ["sin", "add"]


def test_padding_moves_into_a_convolution_and_a_bias_and_a_relu_into_their_op():
    x, window = floats(1, 5, 5, 2), {"window": (3, 3), "strides": (1, 1)}
    padded = B.pad(x, [(0, 0), (0, 1), (2, 0), (0, 0)], 0)
    kernel, zeros = (constant(np.zeros(shape, "float32")) for shape in ((4, 3, 3, 2), 4))
    y = B.conv(padded, kernel, zeros, padding=((0, 0), (0, 0)), **window)
    y = B.maximum(B.add(y, np.arange(4)), 0)
    (y,) = find_integer_ops(Graph([x], [y]), get_target("litert")).outputs
    assert (y.op, y.node.inputs[0], y.node.inputs[2].data.tolist()) == ("conv", x, [0, 1, 2, 3])
    assert (y.node.attrs["padding"], y.node.attrs["clamp"]) == (((0, 1), (2, 0)), (0, np.inf))


def test_a_result_that_is_also_read_in_float_stays_float():
    x = floats(4)
    total = B.add(rounded(x), rounded(x))
    graph = find_integer_ops(Graph([x], [rounded(total, COARSE), total]), get_target("litert"))
    assert [node.grid for node in graph.nodes if node.op == "add"] == [None]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.data())
def test_chains_of_moves_compute_the_same_with_no_more_nodes(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3]), min_size=2, max_size=4))
    y = x = floats(None, *shape)
    for op in data.draw(st.lists(st.sampled_from(["transpose", "expand", "flatten"]), max_size=5)):
        if op == "transpose":
            y = B.transpose(y, axes=tuple(data.draw(st.permutations(range(y.rank)))))
        elif op == "expand":
            y = B.expand_dims(y, axis=data.draw(st.integers(0, y.rank)))
        else:
            y = B.reshape(y, [-1, shape[0]])
    graph, values = Graph([x], [y]), np.arange(5.0 * np.prod(shape)).reshape(5, *shape)
    simpler = simplify(graph)
    np.testing.assert_array_equal(
        *evaluated(simpler, values), *evaluated(graph, values), strict=True
    )
    assert len(ops_in(simpler)) <= len(ops_in(graph))


@pytest.mark.parametrize(
    ("op", "operand", "result"),
    [
        ("reverse", Type("int8", (4,), FINE), Type("int8", (4,), COARSE)),
        ("reverse", Type("float32", (4,)), Type("float32", (5,))),
        ("exp", Type("int8", (4,), FINE), Type("float32", (4,))),
        ("tanh", Type("float32", (4,)), Type("int8", (4,), FINE)),
        ("quantize", Type("float32", (4,)), Type("int16", (4,), FINE)),
    ],
)
def test_the_check_of_the_invariants_notices_a_broken_node(op, operand, result):
    with pytest.raises(AssertionError, match=op):
        graph_invariants.check_node(Node(op, (graph_input(operand),), (result,), {}, Origin()))
