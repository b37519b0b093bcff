"""The ONNX model and the configuration in a folder for onnxruntime-genai."""

import collections
import json
from pathlib import Path
from typing import Any

from keras_qdq._export.backend import FOLDER_MARKS, Draft, Options
from keras_qdq._export.generation import onnx_rules
from keras_qdq._export.generation.onnx_writer import (
    MASK,
    PAST,
    POSITIONS,
    PRESENT,
    TOKENS,
    DecoderWriter,
)
from keras_qdq._export.generation.program import DecoderProgram
from keras_qdq._export.generation.text import TextFormat
from keras_qdq._export.onnx.building import nested
from keras_qdq._export.onnx.writing import value_info
from keras_qdq._export.pipeline import captured, lowered
from keras_qdq._export.result import ExportError, Port
from keras_qdq._graph import rewrite
from keras_qdq._graph.passes import simplify

_MODEL = "model.onnx"
_INPUTS = {TOKENS: "tokens", POSITIONS: "tokens", MASK: "length"}
"""Each input with the name of its second axis."""


def write(program: DecoderProgram, folder: Path, text: TextFormat | None) -> Draft:
    if len({(form.key_heads, form.head_size) for form in program.forms}) > 1:
        raise ExportError(
            f"The attention layers of model {program.model.name!r} have keys of different sizes, "
            "and onnxruntime-genai keeps one size for all. Export to LiteRT-LM."
        )
    options, form = Options(), program.forms[0]
    graph, _ = captured(program, options)
    graph, float_ops = lowered(rewrite(graph, [onnx_rules]), program, options)
    graph = simplify(rewrite(graph, onnx_rules.LATE_RULES))
    size = form.head_size + -form.head_size % onnx_rules.HEAD_SIZE_UNIT
    inputs = [(name, "int32", ["batch", axis]) for name, axis in _INPUTS.items()]
    outputs: list[Any] = [("logits", "float32", ["batch", "tokens", program.vocabulary_size])]
    for ends, names, axis in ((inputs, PAST, "past"), (outputs, PRESENT, "present")):
        shape: list[Any] = ["batch", form.key_heads, axis, size]
        caches = (name % n for n in range(len(program.forms)) for name in names.values())
        ends += [(name, "float32", shape) for name in caches]
    arguments, results = ([value_info(*end) for end in ends] for ends in (inputs, outputs))
    writer = DecoderWriter(program.target, graph)
    writer.write_decoder(results)
    folder.mkdir()
    writer.save(folder / _MODEL, program.model.name, arguments, results, apart=True)
    (folder / FOLDER_MARKS["onnxruntime-genai"]).write_text(
        json.dumps(_config(program, text, size), indent=2)
    )
    if text:
        text.write_hugging_face_files(folder)
    ops = dict(collections.Counter(own.op_type for node in writer.nodes for own in nested(node)))
    ports = [_port(*end) for end in inputs], [_port(*end) for end in outputs]
    return Draft(folder, program, options, *ports, ops, float_ops, writer.layers)


def _port(name: str, dtype: str, shape: list[Any]) -> Port:
    return Port(name, tuple(None if isinstance(size, str) else size for size in shape), dtype)


def _config(program: DecoderProgram, text: TextFormat | None, head_size: int) -> dict[str, Any]:
    form = program.forms[0]
    decoder = {
        "filename": _MODEL,
        "head_size": head_size,
        "hidden_size": program.decoder.hidden.shape[-1],
        "num_attention_heads": form.heads,
        "num_key_value_heads": form.key_heads,
        "num_hidden_layers": len(program.forms),
        "inputs": {**{name: name for name in _INPUTS}, **PAST},
        "outputs": {"logits": "logits", **PRESENT},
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
