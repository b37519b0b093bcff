"""Writes a network as one C source and one header."""

import collections
import dataclasses
import itertools
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_qdq._export import c_files, c_text
from keras_qdq._export.backend import Draft, Options
from keras_qdq._export.c import code_size, library, templates
from keras_qdq._export.c.building import Network, build
from keras_qdq._export.c.source import SourceWriter, stored_form
from keras_qdq._export.golden import Run, golden_runs, predicting
from keras_qdq._export.program import Program
from keras_qdq._export.result import ExportReport, LayerMemory, Port
from keras_qdq._graph.passes.input_ranges import input_ranges


class Content(NamedTuple):
    """The content of a `Draft` for the target "c"."""

    network: Network
    source: SourceWriter

    @property
    def flash_bytes(self) -> int:
        return self.source.flash_bytes.total() + code_size.estimate(self.source)


def write(program: Program, path: Path, options: Options) -> Draft:
    """Writes a draft of the source and the header.

    The user's files differ from it only in their names, initial states and self-test.
    """
    network = build(program, options)
    content = Content(network, SourceWriter(network.plan))
    for file, text in _texts(content, path, [], []).items():
        file.write_text(text)
    steps = dict.fromkeys((call.layer, call.op) for call in content.source.calls)
    # An op may take several calls. To a user, `as_codes` is a cast of the input.
    ops = collections.Counter(op.replace("as_codes", "cast") for _, op in steps)
    facts = network.inputs, network.outputs, dict(ops), network.float_ops
    ranges = input_ranges(network.graph)
    return Draft(path, program, options, *facts, input_ranges=ranges, content=content)


def describe(draft: Draft) -> dict[str, Any]:
    plan, flash = draft.content.network.plan, draft.content.source.flash_bytes
    in_use, peaks = plan.pieces.bytes_in_use(plan.timeline).tolist(), dict[str, int]()
    for call, size in zip(plan.timeline.moments, in_use, strict=True):
        peaks[call.layer] = max(peaks.get(call.layer, 0), size)
    layers = [LayerMemory(name, flash[name], peak) for name, peak in peaks.items()]
    states = (state.buffer for state in draft.content.network.states)
    return {
        "arena_bytes": plan.arena_bytes,
        "flash_bytes": draft.size_bytes,
        "layers": layers,
        "state_bytes": sum(buffer.size_bytes for buffer in states),
        "float_conversions": list(draft.content.source.layers_with_floats),
    }


def write_firmware(draft: Draft, report: ExportReport, has_runs: bool, _: bool) -> ExportReport:
    """Writes the final source to `report.path`, and the header beside it.

    The returned report lists only the ports that the `run` function takes.
    """
    c_files.check_replaceable(report.path)
    runs = golden_runs(draft, report, predicting(draft)) if has_runs else []
    texts = _texts(draft.content, report.path, [state.initial for state in report.states], runs)
    c_files.replace(texts, draft.path.parent)
    inputs, outputs = _ports(draft.content.network)
    return dataclasses.replace(report, inputs=inputs, outputs=outputs, states=[])


def _ports(network: Network) -> list[list[Port]]:
    arguments = network.arguments.items()
    return [[port for name, port in arguments if name.startswith(role)] for role in ("in", "out")]


def _texts(
    content: Content, path: Path, first_states: list[np.ndarray], runs: list[Run]
) -> dict[Path, str]:
    (network, writer), name = content, c_text.identifier(path.stem)
    ports = network.arguments
    inputs, outputs = _ports(network)
    types = [f"const {c_text.type_name(port.dtype)}*" for port in inputs]
    types += [f"{c_text.type_name(port.dtype)}*" for port in outputs]
    parameters = {own: f"{type} {own}" for own, type in zip(ports, types, strict=True)}
    facts: dict[str, object] = {"ARENA_BYTES": network.plan.arena_bytes, "GOLDEN_COUNT": len(runs)}
    facts |= _state_facts(network)
    fields = c_files.header_fields(path, facts, inputs, outputs)
    kernels = (library.definitions()[own].text for own in library.used_by(writer.used))
    unused = (own for own in ("memory", *ports) if not c_text.mentions(writer.body, own))
    signature = f"void {name}_run({', '.join(['void* arena', *parameters.values()])})"
    meanings = (f"\n     {own} is {c_text.string(port.name)}" for own, port in ports.items())
    fields |= {
        "run": c_text.wrapped(signature),
        "arguments": "".join(meanings),
        "has_packed_values": int(writer.has_packed_values),
        "most_axes": writer.most_axes,
        "choice_of_loops": library.choice_of_loops(),
        "kernels": "\n\n".join(kernels),
        "constants": "\n".join(writer.constants).replace("\n/* Layer", "\n\n/* Layer"),
        "body": _indented([*(f"(void){own};" for own in unused), writer.body]),
    }
    extras = [_reset(network, name, first_states)] if first_states else []
    extras += [_self_test(name, parameters, runs, bool(first_states))] if runs else []
    fields["declarations"] = "".join(for_header for for_header, _ in extras)
    fields["functions"] = "".join(for_source for _, for_source in extras)
    files = {path.with_suffix(".h"): templates.HEADER, path: templates.SOURCE}
    return {file: template.format(**fields) for file, template in files.items()}


def _state_facts(network: Network) -> dict[str, object]:
    """Returns the header's macros for the states, with which firmware can set an initial state."""
    facts = c_files.port_facts("STATE", network.inputs[len(network.inputs) - len(network.states) :])
    for n, state in enumerate(network.states):
        facts[f"STATE_{n}_OFFSET"] = network.plan.offsets[state.buffer][0]
        facts[f"STATE_{n}_BYTES"] = state.buffer.size_bytes
    return facts


def _indented(lines: Any, depth: int = 1) -> str:
    return textwrap.indent("\n".join(lines), "  " * depth)


def _reset(network: Network, name: str, first_states: list[np.ndarray]) -> tuple[str, str]:
    """Returns the declaration and the definition of the C function that resets the states."""
    lines = []
    for n, (state, values) in enumerate(zip(network.states, first_states, strict=True)):
        stored = stored_form(values.ravel(), state.buffer.bits)
        address = f"(uint8_t*)arena + {network.plan.offsets[state.buffer][0]}"
        if len(set(stored.tobytes())) == 1:
            lines.append(f"memset({address}, {stored.tobytes()[0]}, {stored.nbytes});")
        else:
            array = f"{c_text.declaration(f'state_{n}', stored)} = {c_text.initializer(stored)};"
            lines += [f"static {array}", f"memcpy({address}, state_{n}, {stored.nbytes});"]
    fields = {"name": name, "body": _indented(lines)}
    return templates.RESET_DECLARATION.format(**fields), templates.RESET.format(**fields)


def _self_test(
    name: str, parameters: dict[str, str], runs: list[Run], has_states: bool
) -> tuple[str, str]:
    """Returns the text of the self-test for the header, and its text for the source."""
    arrays = {
        f"{name}_{key}": values
        for key, values in c_files.golden_arrays(runs).items()
        if key.removeprefix("golden_") in parameters
    }
    heads = list(itertools.starmap(c_text.declaration, arrays.items()))
    outputs = [argument for argument in parameters if argument.startswith("out")]
    arguments = (own if own in outputs else f"{name}_golden_{own}[run]" for own in parameters)
    checks = (templates.CHECK.format(y=y, golden=f"{name}_golden_{y}[run]") for y in outputs)
    definitions = map("{} = {};".format, heads, map(c_text.initializer, arrays.values()))
    signature = ", ".join(["void* arena", *map(parameters.__getitem__, outputs)])
    call = c_text.wrapped(f"{name}_run(arena, {', '.join(arguments)});")
    fields = {
        "self_test": c_text.wrapped(f"int {name}_self_test({signature})"),
        "declarations": "\n".join(f"extern {head};" for head in heads),
        "definitions": "\n\n".join(definitions),
        "reset": f"  {name}_reset(arena);\n" * has_states,
        "count": len(runs),
        "body": _indented([call, *checks], 2),
    }
    return templates.SELF_TEST_DECLARATION.format(**fields), templates.SELF_TEST.format(**fields)
