"""The ONNX model and the configuration in a folder for onnxruntime-genai."""

import collections
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from keras_qdq._export.backend import Draft, Options
from keras_qdq._export.generation import fused_ops
from keras_qdq._export.generation.program import DecoderProgram
from keras_qdq._export.generation.text import TextFormat
from keras_qdq._export.onnx.writing import OnnxWriter, value_info
from keras_qdq._export.pipeline import captured, lowered
from keras_qdq._export.result import ExportError, Port
from keras_qdq._formats import pack_codes
from keras_qdq._graph import Node, Value, rewrite

CONFIG = "genai_config.json"
_MODEL, _DOMAIN = "model.onnx", "com.microsoft"
_INPUTS = {"input_ids": "tokens", "position_ids": "tokens", "attention_mask": "length"}
"""Each input with the name of its second axis."""
_PAST = {"past_key_names": "past_key_values.%d.key", "past_value_names": "past_key_values.%d.value"}
_PRESENT = {"present_key_names": "present.%d.key", "present_value_names": "present.%d.value"}
_HEAD_SIZE_UNIT = 8
"""GroupQueryAttention takes heads whose size is a multiple of this; with rotation, of twice it."""


def write(program: DecoderProgram, folder: Path, text: TextFormat | None) -> Draft:
    if len({(form.key_heads, form.head_size) for form in program.forms}) > 1:
        raise ExportError(
            f"The attention layers of model {program.model.name!r} have keys of different sizes, "
            "and onnxruntime-genai keeps one size for all. Export to LiteRT-LM."
        )
    options, form = Options(), program.forms[0]
    graph, _ = captured(program, options)
    graph, float_ops = lowered(rewrite(graph, [fused_ops]), program, options)
    writer = _GenaiWriter(program)
    rows = [writer.emit("Reshape", name, [-1, 1]) for name in ("input_ids", "position_ids")]
    writer.write(graph, rows)
    writer.rename(writer.by_sequence(writer.real(graph.outputs[0])), "logits")

    size = form.head_size + -form.head_size % _HEAD_SIZE_UNIT
    inputs = [Port(name, ("batch", axis), "int32") for name, axis in _INPUTS.items()]
    outputs = [Port("logits", ("batch", "tokens", program.vocabulary_size), "float32")]
    for ports, names, axis in ((inputs, _PAST, "past"), (outputs, _PRESENT, "present")):
        caches = (name % n for n in range(len(program.forms)) for name in names.values())
        ports += [Port(name, ("batch", form.key_heads, axis, size), "float32") for name in caches]
    ends = ([value_info(own.name, own.dtype, own.shape) for own in p] for p in (inputs, outputs))
    folder.mkdir()
    writer.save(folder / _MODEL, program.model.name, *ends, apart=True)
    (folder / CONFIG).write_text(json.dumps(_config(program, text, size), indent=2))
    if text:
        text.write_hugging_face_files(folder)
    ops = dict(collections.Counter(node.op_type for node in writer.nodes))
    inputs, outputs = (list(map(_with_free_sizes, ports)) for ports in (inputs, outputs))
    return Draft(folder, program, options, inputs, outputs, ops, float_ops, writer.layers)


def _with_free_sizes(port: Port) -> Port:
    shape = tuple(None if isinstance(size, str) else size for size in port.shape)
    return dataclasses.replace(port, shape=shape)


def _config(program: DecoderProgram, text: TextFormat | None, head_size: int) -> dict[str, Any]:
    form = program.forms[0]
    decoder = {
        "filename": _MODEL,
        "head_size": head_size,
        "hidden_size": program.decoder.hidden.shape[-1],
        "num_attention_heads": form.heads,
        "num_key_value_heads": form.key_heads,
        "num_hidden_layers": len(program.forms),
        "inputs": {**{name: name for name in _INPUTS}, **_PAST},
        "outputs": {"logits": "logits", **_PRESENT},
    }
    model = {
        "type": "decoder",
        "context_length": program.context_length,
        "vocab_size": program.vocabulary_size,
        "decoder": decoder,
        **_token_ids(program, text),
    }
    search = {"max_length": program.context_length, "past_present_share_buffer": True}
    return {"model": model, "search": search}


def _token_ids(program: DecoderProgram, text: TextFormat | None) -> dict[str, Any]:
    """The runtime needs a stop token, so a model without a tokenizer gets its last id.

    It skips its padding token at the end of a prompt, and keras-hub's one may be real text.
    """
    if not (text and text.stop_ids):
        return {"eos_token_id": program.vocabulary_size - 1, "pad_token_id": -1}
    start = {} if text.start_id is None else {"bos_token_id": text.start_id}
    return {"eos_token_id": text.stop_ids, "pad_token_id": text.stop_ids[0], **start}


class _GenaiWriter(OnnxWriter):
    """Adds the operators that only ONNX Runtime has."""

    def __init__(self, program: DecoderProgram) -> None:
        super().__init__(program.target, int8_weights=False, may_choose=True)

    def rename(self, old: str, new: str) -> None:
        """Gives a result its name as an output. An Identity might copy it."""
        outputs = next(node.output for node in reversed(self.nodes) if old in node.output)
        outputs[list(outputs).index(old)] = new

    def by_sequence(self, rows: str) -> str:
        """From one row for each token to `[batch, tokens, values]`."""
        sizes = self.emit("Concat", self.emit("Shape", "input_ids"), [-1], axis=0)
        return self.emit("Reshape", rows, sizes)

    def compute(self, node: Node) -> list[str]:
        match node.op:
            case "attention":
                return [self._attention(node)]
            case "rms_norm":
                inputs = map(self.real, node.inputs)
                return [self.emit("SimplifiedLayerNormalization", *inputs, **node.attrs)]
            case "rotary":
                return [self._rotary(*node.inputs)]
            case "dense" if "dynamic" in node.attrs and node.inputs[1].is_grouped:
                return [self._clamped(self._dense_in_groups(*node.inputs), node)]
        return super().compute(node)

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
        form, number, operands = node.attrs["form"], node.attrs["number"], list(node.inputs)
        query, key = (x.node for x in operands[:2])
        is_rotated = query.op == key.op == "rotary" and query.inputs[1:] == key.inputs[1:]
        tables: list[str] = []
        if is_rotated and form.head_size % (2 * _HEAD_SIZE_UNIT) == 0:
            operands[:2] = query.inputs[0], key.inputs[0]
            tables = list(map(self.real, query.inputs[2:]))
        names, missing = list(map(self.real, operands)), -form.head_size % _HEAD_SIZE_UNIT
        if missing:
            names = [self.emit("Pad", name, [0] * 7 + [missing]) for name in names]
        counts = self.emit("ReduceSum", "attention_mask", [1], keepdims=0)
        length = self.emit("Gather", self.emit("Shape", "attention_mask"), 1)
        y, *caches = self.emit(
            "GroupQueryAttention",
            *map(self.by_sequence, names),
            *(name % number for name in _PAST.values()),
            self.emit("Sub", counts, np.int32(1)),
            self.emit("Cast", length, to=TensorProto.INT32),
            *tables,
            count=3,
            domain=_DOMAIN,
            num_heads=form.heads,
            kv_num_heads=form.key_heads,
            scale=form.scale,
            softcap=form.cap or 0.0,
            local_window_size=form.window or -1,
            do_rotary=int(bool(tables)),
        )
        for cache, name in zip(caches, _PRESENT.values(), strict=True):
            self.rename(cache, name % number)
        y = self.emit("Reshape", y, [-1, 1, form.heads, form.head_size + missing])
        return self.emit("Slice", y, [0], [form.head_size], [3]) if missing else y
