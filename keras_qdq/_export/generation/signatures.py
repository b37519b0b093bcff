"""The signatures `prefill_N` and `decode` of a LiteRT file, as LiteRT-LM calls them."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from keras_qdq._export.backend import Draft, Options
from keras_qdq._export.generation.program import DecoderProgram
from keras_qdq._export.litert.writing import ModelWriter
from keras_qdq._export.pipeline import captured, lowered
from keras_qdq._graph import OPS, Builder, Graph, Node, Type, Value, graph_input
from keras_qdq._graph.passes import simplify

_PREFILL_LENGTHS = (1, 8, 32, 128)
"""The runtime cuts a prompt into parts of these lengths, and pads the last part.

It refuses a part that reaches past the cache, so the last tokens of the context need the 1.
"""
_MASKED = -1e30
"""A finite number, so that a row of padding gives no NaN, which would stay in the cache."""


def write(program: DecoderProgram, path: Path) -> Draft:
    options, writer = Options(integer_io=False), ModelWriter(program)
    graph, _ = captured(program, options)
    caches = [f"kv_cache_{kind}_{n}" for n in range(len(program.forms)) for kind in "kv"]
    inputs = ["tokens", "input_pos", "mask", *caches]

    def add(name: str, count: int, outputs: list[str]) -> Draft:
        step = _Step(program, count).graph(graph)
        step, float_ops = lowered(
            Graph(step.inputs, step.outputs[-len(outputs) :]), program, options
        )
        file = writer.add_signature(name, step, inputs, outputs)
        ports = file.ports(file.graph.inputs, inputs), file.ports(file.graph.outputs, outputs)
        return Draft(path, program, options, *ports, file.count_ops(), float_ops, writer.layers)

    draft = add("decode", 1, ["logits", *caches])
    for count in sorted({min(n, program.context_length) for n in _PREFILL_LENGTHS}):
        add(f"prefill_{count}", count, caches)
    writer.save(path)
    return draft


class _Step:
    """The graph for a fixed number of tokens. It returns the logits, and then the caches."""

    def __init__(self, program: DecoderProgram, count: int) -> None:
        self._count, self._length = count, program.context_length
        self._tokens = graph_input(Type("int32", (1, count)))
        self._positions = graph_input(Type("int32", (count,)))
        self._mask = graph_input(Type("float32", (1, 1, count, self._length)))
        shapes = [(1, form.key_heads, self._length, form.head_size) for form in program.forms]
        self._caches = [[graph_input(Type("float32", shape)) for _ in "kv"] for shape in shapes]
        self._updated = list(self._caches)

    def graph(self, captured: Graph) -> Graph:
        b = Builder(captured.outputs[0].node.origin)
        columns = [b.reshape(x, [self._count, 1]) for x in (self._tokens, self._positions)]
        values = dict(zip(captured.inputs, columns, strict=True))
        for node in captured.operations:
            inputs, own = [values.get(x, x) for x in node.inputs], Builder(node.origin)
            results: Any
            if node.op == "attention":
                results = self._attend(own, node, *inputs)
            elif OPS[node.op].shape:  # Its sizes are worked out again, now that all are known.
                results = own.redo(node, *inputs)
            else:
                results = dataclasses.replace(node, inputs=tuple(inputs)).outputs
            results = results if isinstance(results, list) else [results]
            values.update(zip(node.outputs, results, strict=True))
        logits = b.reshape(values[captured.outputs[0]], [1, self._count, -1])
        before, after = ([x for pair in own for x in pair] for own in (self._caches, self._updated))
        inputs = [self._tokens, self._positions, self._mask, *before]
        return simplify(Graph(inputs, [logits, *after]))

    def _attend(self, b: Builder, node: Node, query: Value, key: Value, value: Value) -> Value:
        """The query heads that share a key head are rows of one product, so no key is repeated."""
        form, number, count = node.attrs["form"], node.attrs["number"], self._count
        pairs = zip(self._caches[number], (key, value), strict=True)
        keys, values = self._updated[number] = [self._written(b, *pair) for pair in pairs]
        rows = _heads_first(b, b.multiply(query, form.scale / (form.cap or 1)), form.heads)
        rows = b.reshape(rows, [1, form.key_heads, -1, form.head_size])
        scores = b.matmul(rows, keys, transpose_b=True)
        if form.cap:
            scores = b.multiply(b.tanh(scores), form.cap)
        scores = b.add(
            b.reshape(scores, [1, form.heads, count, -1]), self._mask_for(b, form.window)
        )
        weights = b.reshape(b.softmax(scores, axis=3), [1, form.key_heads, -1, self._length])
        y = b.reshape(b.matmul(weights, values), [1, form.heads, count, form.head_size])
        return b.reshape(b.transpose(y, axes=(0, 2, 1, 3)), [count, -1])

    def _mask_for(self, b: Builder, window: int | None) -> Value:
        """The runtime's mask is only causal."""
        mask = b.maximum(self._mask, _MASKED)
        if window is None:
            return mask
        ages = b.subtract(b.reshape(self._positions, [-1, 1]), np.arange(self._length))
        return b.select(b.less(ages, window), mask, _MASKED)

    def _written(self, b: Builder, cache: Value, rows: Value) -> Value:
        """Returns the cache with the new rows from the first position on."""
        rows, first = _heads_first(b, rows, cache.shape[1]), b.index(self._positions, 0, np.s_[:1])
        start = first if self._count == 1 else b.minimum(first, self._length - self._count)
        corner = b.concatenate([0, 0], start, [0], axis=0)
        if self._count > 1:
            # A padded part may reach past the end. It then starts earlier, and keeps what is there.
            sources = b.add(b.subtract(start, first), np.arange(self._count))
            is_kept = b.reshape(b.less(sources, 0), [-1, 1])
            moved = b.gather(rows, b.maximum(sources, 0), axis=2)
            rows = b.select(is_kept, b.crop(cache, corner, rows.shape), moved)
        return b.update(cache, rows, corner)


def _heads_first(b: Builder, x: Value, heads: int | None) -> Value:
    """From `[tokens, heads * size]` to `[1, heads, tokens, size]`."""
    return b.transpose(b.reshape(x, [1, x.shape[0], heads, -1]), axes=(0, 2, 1, 3))
