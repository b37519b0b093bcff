"""A file as C source, with a header of all that firmware needs to run and to test it."""

import dataclasses
import itertools
import math
import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.micro import running, vela
from keras_qdq._export.micro.interpreter import MicroInterpreter
from keras_qdq._export.program import Program
from keras_qdq._export.result import ExportError, ExportReport, Port
from keras_qdq._export.streaming.program import StreamingProgram
from keras_qdq._targets.litert import LiteRTTarget

_BANNER = "/* Written by keras_qdq. The next export replaces this file. */"
_GOLDEN_RUNS = 3
_C_TYPES = {"float32": "float", "bool": "uint8_t"}

_HEADER = """{banner}
#ifndef {MACRO}_H_
#define {MACRO}_H_

#include <stdint.h>
#include <string.h>

/* Where there is a scale: real = (integer - ZERO_POINT) * SCALE. */
{macros}

#ifdef __cplusplus
extern "C" {{
#endif

/* The model. A golden array has one row per run, of an input or of the output that it must give. */
{declarations}

#ifdef __cplusplus
}}

/* For a tflite::MicroMutableOpResolver<{MACRO}_OP_COUNT>. Returns whether it took them all. */
template <class Resolver>
inline bool {name}_register_ops(Resolver& resolver) {{
  (void)resolver;
  return {calls};
}}
{stream}#endif

#endif
"""
_STREAM = """
/* The state of one stream. It lies outside the arena, where inputs and outputs may overlap. */
struct {name}_stream {{
  {members}

  {name}_stream() {{ Reset(); }}

  void Reset() {{
    {resets}
  }}

  /* Runs one time step on the frame that the interpreter has. Returns whether that worked. */
  template <class Interpreter>
  bool Step(Interpreter& interpreter) {{
    {loads}
    if (interpreter.Invoke() != 0) return false;
    {stores}
    return true;
  }}
}};
"""
_SOURCE = """{banner}
#include <math.h>
#include <stdalign.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{declarations}

alignas(16) {definitions}

#ifdef __cplusplus
}}
#endif
"""


def write_firmware(
    draft: Path, program: Program, report: ExportReport, sample: Any
) -> ExportReport:
    """Writes to `report.path` and beside it. Returns the report of the file that is inside."""
    target, header = cast(LiteRTTarget, program.target), report.path.with_suffix(".h")
    _check_writable(header, report, target)
    interpreter, content = MicroInterpreter(draft.read_bytes()), draft.read_bytes()
    if report.npu:
        content = vela.compiled_path(draft).read_bytes()
        # The CPU's records are those of the file with all ops on it, which has more of them.
        arena_bytes = report.npu.sram_bytes + interpreter.arena_use("tail")
        ops = File(content).count_ops()
        report = dataclasses.replace(
            report, size_bytes=len(content), arena_bytes=arena_bytes, ops=ops
        )
    name = _identifier(report.path.stem)
    methods = sorted(str(target.method_for(op)) for op in report.ops)
    golden = _golden_runs(interpreter, program, sample)
    arrays = {"data": np.frombuffer(content, np.uint8), **golden}
    arrays |= {f"state_{n}_initial": state.initial.ravel() for n, state in enumerate(report.states)}
    facts = {
        "DATA_BYTES": len(content),
        "ARENA_BYTES": report.arena_bytes,
        "OP_COUNT": len(methods),
        "GOLDEN_COUNT": len(golden.get("golden_input_0", ())),
        **_port_facts("INPUT", report.inputs),
        **_port_facts("OUTPUT", report.outputs),
        **_state_facts(report),
    }
    heads = [_head(f"{name}_{key}", values) for key, values in arrays.items()]
    definitions = map("{} = {};".format, heads, map(_initializer, arrays.values()))
    fields = {
        "banner": _BANNER,
        "name": name,
        "MACRO": name.upper(),
        "macros": "\n".join(f"#define {name.upper()}_{key} {v}" for key, v in facts.items()),
        "declarations": "\n".join(f"extern {head};" for head in heads),
        "definitions": "\n\n".join(definitions),
        "calls": "\n      && ".join(f"resolver.{method}() == 0" for method in methods) or "true",
        "stream": _stream_class(name, report),
    }
    texts = {header: _HEADER.format(**fields), report.path: _SOURCE.format(**fields)}
    for path, text in texts.items():
        draft.with_suffix(path.suffix).write_text(text)
    for path in texts:
        os.replace(draft.with_suffix(path.suffix), path)
    return report


def _check_writable(header: Path, report: ExportReport, target: LiteRTTarget) -> None:
    if report.arena_bytes is None:
        raise ExportError(f"The header needs TFLite Micro, to size the arena. {running.INSTALL}")
    if target.npu and report.npu is None:
        raise ExportError(f"C source for an NPU holds what Vela compiles. {vela.INSTALL}")
    if header.is_dir() or (
        header.exists() and not header.read_bytes().startswith(_BANNER.encode())
    ):
        raise ExportError(
            f"{str(header)!r} exists and is not an earlier export, so it is not replaced. "
            "Choose another path."
        )


def _golden_runs(
    interpreter: MicroInterpreter, program: Program, sample: Any
) -> dict[str, np.ndarray]:
    """By the end of their names in C. They are the first of those that `verify` has compared."""
    if sample is None:
        return {}
    runs: list[list[np.ndarray]] = []

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        outputs = interpreter.run(given := list(map(Port.encode, interpreter.inputs, inputs)))
        runs.append(given + outputs)
        return list(map(Port.decode, interpreter.outputs, outputs))

    if isinstance(program, StreamingProgram):
        sequences, _ = next(program.parts(program.whole.as_inputs(sample)))
        steps: Iterator[Any] = program.stream(run, sequences, program.first_states(sequences))
    else:
        steps = (run(part) for part, _ in program.parts(program.as_inputs(sample)))
    list(itertools.islice(steps, _GOLDEN_RUNS))
    names = [f"golden_input_{n}" for n in range(len(interpreter.inputs))]
    names += [f"golden_output_{n}" for n in range(len(interpreter.outputs))]
    return {name: np.stack([run[n].ravel() for run in runs]) for n, name in enumerate(names)}


def _port_facts(role: str, ports: list[Port]) -> dict[str, object]:
    facts: dict[str, object] = {f"{role}_COUNT": len(ports)}
    for n, port in enumerate(ports):
        own = {
            "NAME": _string(port.name),
            "TYPE": _c_type(port.dtype),
            "SHAPE": "{" + ", ".join(map(str, port.shape or (1,))) + "}",
            "SIZE": math.prod(size or 1 for size in port.shape),
        }
        if port.scale:
            own |= {"SCALE": _number(port.scale), "ZERO_POINT": f"({port.zero_point})"}
        facts |= {f"{role}_{n}_{key}": value for key, value in own.items()}
    return facts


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

    members = (_head(f"state_{n}", s.initial.ravel()) for n, s in enumerate(report.states))
    return bool(report.states) * _STREAM.format(
        name=name,
        members="\n  ".join(f"{member.removeprefix('const ')};" for member in members),
        resets=each("memcpy(state_{n}, {name}_state_{n}_initial, {M}_BYTES);"),
        loads=each("memcpy(interpreter.input({M}_INPUT)->data.raw, state_{n}, {M}_BYTES);"),
        stores=each("memcpy(state_{n}, interpreter.output({M}_OUTPUT)->data.raw, {M}_BYTES);"),
    )


def _identifier(text: str) -> str:
    name = "_".join(re.findall(r"[A-Za-z0-9]+", text))
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def _string(text: str) -> str:
    def escaped(byte: int) -> str:
        return chr(byte) if re.match(r"[\w .:/-]", chr(byte), re.ASCII) else f"\\{byte:03o}"

    return '"' + "".join(map(escaped, text.encode())) + '"'


def _c_type(dtype: str) -> str:
    return _C_TYPES.get(dtype, f"{dtype}_t")


def _number(value: float) -> str:
    if not isinstance(value, float):
        return str(int(value))
    if math.isfinite(value):
        return f"{value:.8e}f"
    return str(value).replace("inf", "infinity").upper()


def _head(name: str, values: np.ndarray) -> str:
    return f"const {_c_type(values.dtype.name)} {name}" + "".join(f"[{n}]" for n in values.shape)


def _initializer(values: np.ndarray) -> str:
    if values.ndim > 1:
        return "{\n" + textwrap.indent(",\n".join(map(_initializer, values)), "  ") + "\n}"
    numbers = list(map(_number, values.tolist()))
    rows = (", ".join(numbers[start : start + 16]) for start in range(0, len(numbers), 16))
    return "{\n  " + ",\n  ".join(rows) + "\n}"
