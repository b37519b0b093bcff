"""The inputs and outputs of a LiteRT file, which are integers where they can be."""

from keras_qdq._graph import OPS, Builder, Graph, Node, Value, graph_input, rewrite, rule
from keras_qdq._graph.passes.integer_ops import codes_behind


def with_ports(graph: Graph, integer_io: bool) -> Graph:
    return rewrite(with_integer_ports(graph, integer_io), [_round_as_predict_does])


def with_integer_ports(graph: Graph, integer_io: bool) -> Graph:
    """Makes the inputs and outputs integers where possible, if `integer_io` is set.

    The application then quantizes the inputs and dequantizes the outputs.
    """
    if not integer_io:
        return graph
    outputs = [codes_behind(y) or y for y in graph.outputs]
    return _with_integer_inputs(Graph(graph.inputs, outputs))


def _with_integer_inputs(graph: Graph) -> Graph:
    """Makes an input integer if the graph does nothing with its values but quantize them."""
    codes = {}
    for x in set(graph.inputs) - set(graph.outputs):
        readers = [node for node in graph.nodes if x in node.inputs and node.op != "shape"]
        if [node.op for node in readers] == ["quantize"]:
            codes[x] = graph_input(readers[0].output.type)
    inputs = [codes.get(x, x) for x in graph.inputs]

    @rule("quantize")
    def take_codes(b: Builder, node: Node) -> Value | None:
        (x,) = node.inputs
        return x if x in codes.values() and x.grid.equals(node.grid) else None

    return Graph(inputs, rewrite(graph, [take_codes], inputs=codes).outputs)


@rule("quantize")
def _round_as_predict_does(b: Builder, node: Node) -> Value | None:
    """Rounds the application's floats before a QUANTIZE sees them.

    That op multiplies by the reciprocal in one runtime, and rounds ties away from zero in another.
    """
    source = x = node.inputs[0]
    while OPS[source.op].keeps_values:
        source = source.node.inputs[OPS[source.op].data][0]
    is_rounded = x.op == "multiply" and x.node.inputs[0].op == "round"
    is_known = source.op in ("input", "cast") or source.node.origin.is_exact
    if x.grid or is_rounded or not is_known:
        return None
    exactly, scale = b.exactly(), node.output.grid.scale.reshape(1)
    return b.redo(node, exactly.multiply(exactly.round(exactly.divide(x, scale)), scale))
