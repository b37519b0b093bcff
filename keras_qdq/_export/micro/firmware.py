"""A file as C source, with a header of all that firmware needs to run and to test it."""

import dataclasses
import math
import os
import re
import textwrap
import zlib
from pathlib import Path

import numpy as np

from keras_qdq._export.backend import Draft
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.micro.running import INSTALL, MicroInterpreter
from keras_qdq._export.micro.vela import INSTALL_VELA, compiled_path
from keras_qdq._export.result import ExportError, ExportReport, Port
from keras_qdq._targets.target import Target

_BANNER = "/* Written by keras_qdq. The next export replaces this file. */"
_GOLDEN_RUNS = 3
_C_TYPES = {"float32": "float", "bool": "uint8_t"}

_HEADER = """{banner}
#if defined({MACRO}_H_) && {MACRO}_H_ != {file_number}
#error "Another model has the same C identifiers. Export one of them under another name."
#endif
#ifndef {MACRO}_H_
#define {MACRO}_H_ {file_number}

#include <stdint.h>
#include <string.h>

/* Where there is a scale: real = (integer - ZERO_POINT) * SCALE. */
{macros}

#ifdef __cplusplus
extern "C" {{
#endif

/* The model. A golden array has one row per run, of a random input or of the right output. */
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


def write_firmware(checked: Draft, report: ExportReport, has_golden_runs: bool) -> ExportReport:
    """Writes to `report.path` and beside it. Returns the report of the file that is inside."""
    draft, target, header = checked.path, checked.program.target, report.path.with_suffix(".h")
    _check_writable(header, report, target)
    interpreter, content = MicroInterpreter(draft.read_bytes()), draft.read_bytes()
    if report.npu:
        content = compiled_path(draft).read_bytes()
        # The CPU's records are those of the file with all ops on it, which has more of them.
        arena_bytes = report.npu.sram_bytes + interpreter.arena_use("tail")
        size, ops = len(content), File.read(content).count_ops()
        report = dataclasses.replace(report, size_bytes=size, arena_bytes=arena_bytes, ops=ops)
    name = _identifier(report.path.stem)
    methods = sorted(str(target.method_for(op)) for op in report.ops)
    golden = _golden_runs(interpreter, report) if has_golden_runs else {}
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
        "file_number": f"{zlib.crc32(report.path.stem.encode())}u",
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


def _check_writable(header: Path, report: ExportReport, target: Target) -> None:
    if report.arena_bytes is None:
        raise ExportError(f"The header needs TFLite Micro, to size the arena. {INSTALL}")
    if target.npu and report.npu is None:
        raise ExportError(f"C source for an NPU holds what Vela compiles. {INSTALL_VELA}")
    for path in (header, report.path):
        if path.exists() and not _is_ours(path):
            raise ExportError(
                f"{str(path)!r} exists and is not an earlier export, so it is not replaced. "
                "Choose another path."
            )
    name = _identifier(header.stem)
    for other in header.parent.glob("*.h"):
        is_alike = _identifier(other.stem).upper() == name.upper() and other.name != header.name
        if is_alike and _is_ours(other):
            raise ExportError(
                f"{other.name!r} beside it has the same C identifiers, which start with {name!r}. "
                "Choose a name that differs in a letter or a digit."
            )


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_BANNER.encode())


def _golden_runs(interpreter: MicroInterpreter, report: ExportReport) -> dict[str, np.ndarray]:
    """Keys are the ends of names in C. Inputs are random, since firmware is handed to others."""
    generator, count = np.random.default_rng(0), len(report.states)
    ports = interpreter.inputs[: len(interpreter.inputs) - count]
    states, runs = [state.initial for state in report.states], []
    for _ in range(_GOLDEN_RUNS):
        inputs = [*(_random_input(generator, port) for port in ports), *states]
        runs.append(inputs + (outputs := interpreter.run(inputs)))
        states = outputs[len(outputs) - count :]
    names = [f"golden_input_{n}" for n in range(len(interpreter.inputs))]
    names += [f"golden_output_{n}" for n in range(len(interpreter.outputs))]
    return {name: np.stack([run[n].ravel() for run in runs]) for n, name in enumerate(names)}


def _random_input(generator: np.random.Generator, port: Port) -> np.ndarray:
    shape = [size or 1 for size in port.shape]
    if port.scale:
        limits = np.iinfo(port.dtype)
        return generator.integers(limits.min, limits.max, shape, port.dtype, endpoint=True)
    values = generator.normal(size=shape)
    # Ids and masks get 0 and 1, which any table has.
    return (values if port.dtype == "float32" else values > -0.5).astype(port.dtype)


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
    """A letter that C does not have stands as its code point."""
    spelled = re.sub(r"[^\x00-\x7f]", lambda match: f" u{ord(match[0]):x} ", text)
    name = "_".join(re.findall(r"[A-Za-z0-9]+", spelled))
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
