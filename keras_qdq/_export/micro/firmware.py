"""Writes a .tflite file as C source, with a header that lets firmware run and test it."""

import dataclasses
from typing import Any

import flatbuffers
import numpy as np

from keras_qdq._export import c_files, c_text
from keras_qdq._export.backend import Draft
from keras_qdq._export.golden import Run, golden_runs
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.micro import templates
from keras_qdq._export.micro.arena import arenas
from keras_qdq._export.micro.running import INSTALL, MicroInterpreter
from keras_qdq._export.micro.vela import INSTALL_VELA, compiled_path
from keras_qdq._export.result import ExportError, ExportReport
from keras_qdq._targets.micro.support import method_for
from keras_qdq._targets.target import Target

_TYPED_KERNELS = """ADD_INT8 ADD_INT16 AVERAGE_POOL_2D_INT8 AVERAGE_POOL_2D_INT16 CONV_2D_INT4
    CONV_2D_INT8 CONV_2D_INT16 DEPTHWISE_CONV_2D_INT8 DEPTHWISE_CONV_2D_INT16 FULLY_CONNECTED_INT4
    FULLY_CONNECTED_INT8 FULLY_CONNECTED_INT16 MAX_POOL_2D_INT8 MAX_POOL_2D_INT16 MUL_INT8
    SOFTMAX_INT8 SOFTMAX_INT8_INT16 SOFTMAX_INT16"""
"""The single-type kernels that TFLite Micro has long had, each as `Register_NAME`."""
_LONGEST_SAFE_SOFTMAX = 8
"""The longest 16-bit softmax that is safe from CMSIS-NN's fault (see `templates.SOFTMAX`).

The sum of so few exponentials has too few bits to be rounded.
"""


def write_firmware(
    draft: Draft, report: ExportReport, has_runs: bool, has_layers: bool
) -> ExportReport:
    """Writes the source to `report.path`, and the header beside it.

    Returns the report of the .tflite file that the source embeds. `has_runs` adds golden runs, and
    `has_layers` also adds each layer's golden values.
    """
    name = c_text.identifier(report.path.stem)
    _check_tools(report, draft.program.target)
    c_files.check_replaceable(report.path)
    content = (compiled_path(draft.path) if report.npu else draft.path).read_bytes()
    file = File.read(content)
    if report.npu:
        on_boards = arenas(file)
        own: dict[str, Any] = {"size_bytes": len(content), "ops": file.count_ops()}
        own |= {"board_arena_bytes": on_boards, "arena_bytes": max(on_boards.values())}
        report = dataclasses.replace(report, **own)
    runs = (
        golden_runs(draft, report, MicroInterpreter(draft.path.read_bytes()).run)
        if has_runs
        else []
    )
    layers = _layer_arrays(draft, file, runs[0]) if has_layers else {}
    arrays = {"data": np.frombuffer(content, np.uint8), **c_files.golden_arrays(runs), **layers}
    arrays |= {f"state_{n}_initial": state.initial.ravel() for n, state in enumerate(report.states)}
    facts = {
        "DATA_BYTES": len(content),
        "OP_COUNT": len(report.ops),
        "GOLDEN_COUNT": len(runs),
        "LAYER_COUNT": len(layers.get("layer_names", ())),
        **_state_facts(report),
    }
    heads = [c_text.declaration(f"{name}_{key}", values) for key, values in arrays.items()]
    definitions = map("{} = {};".format, heads, map(c_text.initializer, arrays.values()))
    fields = {
        **c_files.header_fields(report.path, facts, report.inputs, report.outputs),
        "arena": _arena_macros(name, report),
        "declarations": "\n".join(f"extern {head};" for head in heads),
        "definitions": "\n\n".join(definitions),
        **_registration(name, file),
        "stream": _stream_class(name, report),
        "layer_check": _layer_check(name, report) if layers else "",
    }
    texts = {report.path.with_suffix(".h"): templates.HEADER, report.path: templates.SOURCE}
    c_files.replace(
        {path: text.format(**fields) for path, text in texts.items()}, draft.path.parent
    )
    return report


def _check_tools(report: ExportReport, target: Target) -> None:
    if report.arena_bytes is None:
        raise ExportError(f"Exporting C source needs TFLite Micro to check the model. {INSTALL}")
    if target.npu and report.npu is None:
        raise ExportError(f"C source for an NPU needs Vela to compile the model. {INSTALL_VELA}")


def _arena_macros(name: str, report: ExportReport) -> str:
    if report.npu:
        fields = {"arena": report.arena_bytes, "cache": report.npu.cache_bytes}
        return templates.ARENA_FOR_NPU.format(MACRO=name.upper(), **fields)
    sizes = report.board_arena_bytes
    reference, cmsis_nn, helium = sizes["reference"], sizes["cmsis-nn"], sizes["cmsis-nn-helium"]
    return templates.ARENA_BY_BUILD.format(
        MACRO=name.upper(),
        anywhere=report.arena_bytes,
        helium=helium,
        helium_or_reference=max(helium, reference),
        cmsis_nn=cmsis_nn,
        cmsis_nn_or_reference=max(cmsis_nn, reference),
    )


def kernels_to_link(file: File) -> dict[str, str]:
    """Returns the name of the runtime kernel to link for each kind of op.

    If the file uses the op with only one type, and Micro has a kernel for that type, that kernel is
    chosen. Otherwise the general kernel is, which has the op's name.
    """
    kernels: dict[str, set[str]] = {}
    for graph, op in file.ops_by_graph():
        kind = graph.kind(op)
        types = [graph.dtype(op.inputs[0]), graph.dtype(op.outputs[0])]
        if "int4" in map(graph.dtype, op.inputs):
            types = ["int4"]
        kernels.setdefault(kind, set()).add("_".join([kind, *dict.fromkeys(types)]).upper())
    return {
        kind: kernel if kernel in _TYPED_KERNELS.split() and not others else kind
        for kind, (kernel, *others) in sorted(kernels.items())
    }


def _registration(name: str, file: File) -> dict[str, str]:
    """Returns the calls that register the file's ops, and the text that those calls need."""
    arguments = {
        kind: f"{name.upper()}_KERNEL({kernel})" * (kernel != kind)
        for kind, kernel in kernels_to_link(file).items()
    }
    has_long_softmax = any(
        (graph.kind(op), graph.dtype(op.inputs[0])) == ("SOFTMAX", "int16")
        and graph.shape(op.inputs[0])[-1] > _LONGEST_SAFE_SOFTMAX
        for graph, op in file.ops_by_graph()
    )
    text = templates.TYPED_KERNELS * any(arguments.values())
    if has_long_softmax:
        arguments["SOFTMAX"], text = f"{name}_softmax()", text + templates.SOFTMAX
    calls = (f"resolver.{method_for(kind)}({own}) == 0" for kind, own in arguments.items())
    return {
        "kernels": text.format(name=name, MACRO=name.upper()),
        "calls": "\n      && ".join(calls) or "true",
    }


def _layer_arrays(draft: Draft, file: File, run: Run) -> dict[str, np.ndarray]:
    """Returns the golden output of each op of `file` for one run.

    The outputs come from the draft, and are matched by name, since Vela keeps the names of tensors.
    """
    whole = File.read(draft.path)
    whole.graph.outputs = [y for op in whole.graph.operators or () for y in op.outputs]
    builder = flatbuffers.Builder()
    builder.Finish(whole.model.Pack(builder), file_identifier=b"TFL3")
    results = MicroInterpreter(bytes(builder.Output())).run(run.inputs)
    values = {whole.name(n): y.tobytes() for n, y in zip(whole.graph.outputs, results, strict=True)}
    rows = [
        (f"{draft.layers[file.name(y)]}: {file.kind(op)}", number, y, values[file.name(y)])
        for number, op in enumerate(file.graph.operators or ())
        for y in op.outputs
        if file.kind(op) != "RESHAPE"
        and len(values.get(file.name(y), b"")) == file.size_bytes(y) > 0
    ]
    if not rows:
        return {}
    names, ops, tensors, contents = zip(*rows, strict=True)
    return {
        "layer_names": np.array(names, object),
        "layer_ops": np.array(ops, np.int32),
        "layer_tensors": np.array(tensors, np.int32),
        "layer_starts": np.cumsum([0, *map(len, contents)], dtype=np.int32),
        "layer_values": np.frombuffer(b"".join(contents), np.uint8),
    }


def _layer_check(name: str, report: ExportReport) -> str:
    arrays = enumerate(f"{name}_golden_input_{n}[0]" for n in range(len(report.inputs)))
    loads = (f"memcpy(input({n})->data.data, {array}, sizeof {array});" for n, array in arrays)
    return templates.LAYER_CHECK.format(name=name, MACRO=name.upper(), loads="\n    ".join(loads))


def _state_facts(report: ExportReport) -> dict[str, int]:
    facts = {"STATE_COUNT": (count := len(report.states))}
    for n, state in enumerate(report.states):
        facts[f"STATE_{n}_INPUT"] = len(report.inputs) - count + n
        facts[f"STATE_{n}_OUTPUT"] = len(report.outputs) - count + n
        facts[f"STATE_{n}_BYTES"] = state.initial.nbytes
    return facts


def _stream_class(name: str, report: ExportReport) -> str:
    def each(line: str) -> str:
        macros = (f"{name.upper()}_STATE_{n}" for n in range(len(report.states)))
        return "\n    ".join(line.format(n=n, M=m, name=name) for n, m in enumerate(macros))

    members = (
        c_text.declaration(f"state_{n}", s.initial.ravel()) for n, s in enumerate(report.states)
    )
    return bool(report.states) * templates.STREAM.format(
        name=name,
        members="\n  ".join(f"{member.removeprefix('const ')};" for member in members),
        resets=each("memcpy(state_{n}, {name}_state_{n}_initial, {M}_BYTES);"),
        loads=each("memcpy(interpreter.input({M}_INPUT)->data.raw, state_{n}, {M}_BYTES);"),
        stores=each("memcpy(state_{n}, interpreter.output({M}_OUTPUT)->data.raw, {M}_BYTES);"),
    )
