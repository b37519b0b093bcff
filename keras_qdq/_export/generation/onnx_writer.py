"""Writing a decoder with the operators that only ONNX Runtime has."""

from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto

from keras_qdq._export.onnx import operators
from keras_qdq._export.onnx.writing import OnnxWriter
from keras_qdq._formats import pack_codes
from keras_qdq._graph import ELEMENTWISE, Graph, Node, Value

TOKENS, POSITIONS, MASK = "input_ids", "position_ids", "attention_mask"
PAST = {"past_key_names": "past_key_values.%d.key", "past_value_names": "past_key_values.%d.value"}
PRESENT = {"present_key_names": "present.%d.key", "present_value_names": "present.%d.value"}
_DOMAIN = "com.microsoft"


class DecoderWriter(OnnxWriter):
    def __init__(self, target: Any, graph: Graph) -> None:
        super().__init__(target, int8_weights=False, may_choose=True)
        self._graph, self._is_one_token = graph, False
        norms = (node for node in graph.operations if node.op == "rms_norm")
        self._norm_of = {norm.inputs[0]: norm for norm in norms if _is_residual_sum(norm.inputs[0])}
        self._caches: dict[int, list[str]] = {}
        self._sequences: dict[str, str] = {}
        """For each name of a matrix of rows, the `[batch, tokens, values]` that it is made from."""
        self._is_in_sequences = False

    def write_decoder(self, outputs: list[ValueInfoProto]) -> None:
        """Rounding each row to its own range takes twenty nodes, and rounding one row takes one.

        So if layers do that, the graph has a second branch for a single token. Both read the same
        weights.
        """
        if sum(map(_rounds_by_rows, self._graph.operations)) <= 1:
            results = self._write_step()
        else:
            is_one = self.emit("Equal", self.emit("Size", TOKENS), 1)
            branches = {"then_branch": self._branch(True, outputs)}
            branches["else_branch"] = self._branch(False, outputs)
            results = self.emit("If", is_one, count=len(outputs), **branches)
        names = dict(zip(results, (output.name for output in outputs), strict=True))
        for node in self.nodes:  # An Identity would copy each cache.
            node.output[:] = [names.get(name, name) for name in node.output]

    def _branch(self, is_one_token: bool, outputs: list[ValueInfoProto]) -> Any:
        def write() -> tuple[list[Any], list[Any]]:
            pairs = zip(self._write_step(), outputs, strict=True)
            return [], [ValueInfoProto(name=name, type=like.type) for name, like in pairs]

        self._is_one_token = is_one_token
        return self.subgraph("one_token" if is_one_token else "many_tokens", write)

    def _write_step(self) -> list[str]:
        """Returns the logits, and then the keys and values of each attention."""
        self.write(self._graph, [self.emit("Reshape", x, [-1, 1]) for x in (TOKENS, POSITIONS)])
        logits = self._by_sequence(self.real(self._graph.outputs[0]))
        return [logits, *(name for _, pair in sorted(self._caches.items()) for name in pair)]

    def _by_sequence(self, rows: str) -> str:
        """From one row for each token to `[batch, tokens, values]`."""
        sizes = self.emit("Concat", self.emit("Shape", TOKENS), [-1], axis=0)
        return self._sequences.get(rows) or self.emit("Reshape", rows, sizes)

    def real(self, x: Value) -> str:
        name = super().real(x)
        return self._by_sequence(name) if self._is_in_sequences and x.data is None else name

    def compute(self, node: Node) -> list[str]:
        """Attention has an axis for the batch. Nodes behind it keep that, which saves reshapes."""
        operands = [x for x in node.inputs if x.data is None]
        is_behind = any(self._stored.get(x) in self._sequences for x in operands)
        if node.op != "attention" and not (is_behind and _takes_any_rank(node, operands)):
            return self._compute(node)
        self._is_in_sequences = True
        (y,) = self._compute(node)
        self._is_in_sequences = False
        rows = self.emit(
            "Reshape", y, [-1, node.output.shape[1]]
        )  # It is dropped if none reads it.
        self._sequences[rows] = y
        return [rows]

    def _compute(self, node: Node) -> list[str]:
        match node.op:
            case "attention":
                return [self._attention(node)]
            case "add" if node.output in self._norm_of:
                return [self._sum_and_norm(self._norm_of[node.output])[-1]]
            case "rms_norm" if self._norm_of.get(node.inputs[0]) is node:
                return [self._sum_and_norm(node)[0]]
            case "rms_norm":
                inputs = map(self.real, node.inputs)
                return [self.emit("SimplifiedLayerNormalization", *inputs, **node.attrs)]
            case "rotary":
                return [self._rotary(*node.inputs)]
            case "dense" if "dynamic" in node.attrs and node.inputs[1].is_grouped:
                return [self.clamped(self._dense_in_groups(*node.inputs), node)]
            case "dense" if self._is_one_token and _rounds_by_rows(node):
                x, _, bias = node.inputs
                offset = None if bias.is_zero else self.real(bias)
                y = operators.dense_on_one_row(self, self.real(x), node, offset)
                return [self.clamped(y, node)]
        return super().compute(node)

    def _sum_and_norm(self, norm: Node) -> list[str]:
        """Returns the normalized sum first, and the sum last. Both come from one node."""
        total, gain = norm.inputs
        inputs = map(self.real, (*total.node.inputs, gain))
        operator = "SkipSimplifiedLayerNormalization"
        return list(self.emit(operator, *inputs, count=4, domain=_DOMAIN, **norm.attrs))

    def _dense_in_groups(self, x: Value, kernel: Value, bias: Value) -> str:
        """The runtime would fuse this operator by itself, but then copy each weight twice."""
        grid, (outputs, inputs) = kernel.grid, kernel.data.shape

        def nibbles(codes: np.ndarray) -> np.ndarray:
            even = np.pad(codes.astype(np.int8) + 8, [(0, 0), (0, codes.shape[1] % 2)])
            return np.frombuffer(pack_codes(even), np.uint8).reshape(outputs, -1)

        size = grid.format.group_size
        weights = self.constant(nibbles(kernel.data).reshape(outputs, -1, size // 2), "kernel")
        zero_points = nibbles(grid.zero_point) if grid.zero_point.any() else ""
        operands = weights, grid.scale, zero_points, "", "" if bias.is_zero else self.real(bias)
        sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": size, "accuracy_level": 4}
        return self.emit("MatMulNBits", self.real(x), *operands, domain=_DOMAIN, **sizes)

    def _rotary(self, x: Value, positions: Value, *tables: Value) -> str:
        """The operator takes `[batch, heads, tokens, size]`, and each row is a batch here."""
        by_head = self.emit("Reshape", self.real(x), [-1, x.shape[2], 1, x.shape[3]])
        ids = self.emit("Cast", self.real(positions), to=TensorProto.INT64)
        y = self.emit("RotaryEmbedding", by_head, ids, *map(self.real, tables), domain=_DOMAIN)
        return self.emit("Reshape", y, [-1, *x.shape[1:]])

    def _attention(self, node: Node) -> str:
        form, number = node.attrs["form"], node.attrs["number"]
        tables = node.inputs[-2:] if node.attrs.get("rotates") else ()
        operands = [self.real(x) for x in node.inputs if x not in tables]
        last_positions = self.emit(
            "Sub", self.emit("ReduceSum", MASK, [1], keepdims=0), np.int32(1)
        )
        length = self.emit("Gather", self.emit("Shape", MASK), 1)
        y, *self._caches[number] = self.emit(
            "GroupQueryAttention",
            *(*operands, "", "")[:3],
            *(name % number for name in PAST.values()),
            last_positions,
            self.emit("Cast", length, to=TensorProto.INT32),
            *map(self.real, tables),
            count=3,
            domain=_DOMAIN,
            num_heads=form.heads,
            kv_num_heads=form.key_heads,
            scale=form.scale,
            softcap=form.cap or 0.0,
            local_window_size=form.window or -1,
            do_rotary=int(bool(tables)),
        )
        return str(y)


def _takes_any_rank(node: Node, operands: list[Value]) -> bool:
    if node.op == "dense":
        return "dynamic" in node.attrs and node.inputs[1].is_grouped
    is_per_row = node.op in ELEMENTWISE or node.op == "rms_norm"
    return is_per_row and all(x.shape == node.output.shape for x in operands)


def _is_residual_sum(x: Value) -> bool:
    is_plain_sum = x.op == "add" and x.rank == 2 and not x.node.attrs
    return is_plain_sum and all(term.shape == x.shape for term in x.node.inputs)


def _rounds_by_rows(node: Node) -> bool:
    return node.op == "dense" and "dynamic" in node.attrs and not node.inputs[1].is_grouped
