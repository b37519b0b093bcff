"""The constants and the statements of a network, as C text."""

import collections
import textwrap
from typing import Any

import numpy as np

from keras_qdq._export import c_text
from keras_qdq._export.c import library
from keras_qdq._export.c.calls import Buffer, KernelCall, Repeat, Struct, Tensor
from keras_qdq._export.c.memory import MemoryPlan
from keras_qdq._export.c.timeline import Stage, Strips, calls_of
from keras_qdq._formats import pack_codes

_OVERREAD = {"weights": 15, "biases": 7, "multipliers": 3, "shifts": 3}
"""How many entries past the end of each array a tuned loop may read. Other packed arrays get 3."""
_LAYOUT_BYTES = 12
_LONGEST_NAME = 40


def stored_form(values: np.ndarray, bits: int) -> np.ndarray:
    """Returns the array that holds these values with `bits` bits each."""
    if bits < 8:
        return np.frombuffer(pack_codes(values.astype(np.int8), bits), np.uint8)
    if values.dtype.kind == "f":  # C has no literal for infinity without math.h.
        return values if np.isfinite(values).all() else values.view(np.int32)
    if values.dtype == np.int64:
        values = values.clip(-(2**31), 2**31 - 1)
    is_stored = values.dtype.itemsize * 8 == bits and values.dtype != bool
    return values if is_stored else values.astype(f"int{bits}")


class SourceWriter:
    """Writes the statements of a memory plan, and collects the constants that they refer to."""

    def __init__(self, plan: MemoryPlan) -> None:
        self._plan = plan
        self.calls = calls = [call for stage in plan.stages for call in calls_of(stage)]
        self._names = {
            call: f"step{n}_{c_text.identifier(call.layer)[-_LONGEST_NAME:].strip('_')}"
            for n, call in enumerate(calls, 1)
        }
        self.most_axes = max((call.settings.fields.get("rank", 1) for call in calls), default=1)
        buffers = (access.buffer for call in calls for access in call.accesses)
        widths = [call.settings.fields.get("weight_bits", 8) for call in calls]
        self.has_packed_values = min([8, *widths, *(buffer.bits for buffer in buffers)]) < 8
        self.constants: list[str] = []
        self.flash_bytes: collections.Counter[str] = collections.Counter()
        """The bytes that the constants of each layer take on a 32-bit core."""
        self.used: set[str] = set()
        """The names of the C functions and types that the text refers to."""
        self.layers_with_floats: dict[str, None] = {}
        self._arrays: dict[Any, str] = {}
        self._taken: collections.Counter[str] = collections.Counter()
        self._layer = self._prefix = ""
        self.body = "\n".join(line for stage in plan.stages for line in self._stage(stage, 0))

    def _stage(self, stage: Stage, depth: int) -> list[str]:
        turn = f"turn{depth or ''}"
        if isinstance(stage, KernelCall):
            outer, size = f"turn{depth - 1 or ''}", stage.frame
            ends = (f"{outer} * {size}", f"({outer} + 1) * {size}") if size else (0, stage.size)
            return [self._call(stage, *ends)]
        if isinstance(stage, Repeat):
            comment, count = f"The time steps of {c_text.string(stage.layer)}.", stage.turns
            lines = [line for inner in stage.body for line in self._stage(inner, depth + 1)]
        else:
            comment = "These calls take turns on small pieces of their tensors, to save RAM."
            count = len(stage.progress) - 1
            lines = self._turns(stage, turn)
        head = [f"/* {comment} */", f"for (int32_t {turn} = 0; {turn} < {count}; ++{turn}) {{"]
        return [*head, *(textwrap.indent(line, "  ") for line in lines), "}"]

    def _turns(self, strips: Strips, turn: str) -> list[str]:
        lines = []
        for call, progress in zip(strips.calls, strips.progress.T, strict=True):
            self._start(call)
            done = [turn, f"({turn} + 1)"]
            if not np.array_equal(progress, range(len(progress))):
                table = self._array(progress.astype(np.uint8), "progress")
                done = [f"{table}[{turn}]", f"{table}[{turn} + 1]"]
            size = self._plan.pieces.strip_size(call)
            lines.append(self._call(call, *(f"{count} * {size}" for count in done)))
        return lines

    def _start(self, call: KernelCall) -> None:
        if self._prefix != self._names[call]:
            self._layer, self._prefix = call.layer, self._names[call]
            self.constants.append(f"/* Layer {c_text.string(call.layer)}: {call.op}. */")

    def _call(self, call: KernelCall, first: object, end: object) -> str:
        self._start(call)
        self.used.add(call.kernel)
        arguments = [self._address(access.buffer) for access in call.accesses]
        if call.kernel == "Traverse":
            arguments += ["NULL"] * (4 - len(arguments))
        if call.scratch_bytes:
            arguments.append(self._address(self._plan.timeline.scratch[call]))
        settings = self._define(call.settings, "")
        return c_text.wrapped(f"{call.kernel}({settings}, {', '.join(arguments)}, {first}, {end});")

    def _address(self, buffer: Buffer) -> str:
        if buffer.data is not None:
            padding = _OVERREAD.get(buffer.role, 3 * (buffer.bits < 8))
            return self._array(stored_form(buffer.data, buffer.bits), buffer.role, padding)
        if buffer.port:
            return buffer.port
        start, *others = self._plan.offsets[buffer]
        return "memory" if others or not start else f"memory + {start}"

    def _name(self, role: str) -> str:
        self._taken[name := f"{self._prefix}_{role}".rstrip("_")] += 1
        return name + str(self._taken[name]) * (self._taken[name] > 1)

    def _array(self, values: np.ndarray, role: str, padding: int = 0) -> str:
        """Defines a constant array, and returns its name. Equal arrays are stored once."""
        key = values.dtype, values.tobytes(), padding
        if key not in self._arrays:
            self._arrays[key] = name = self._name(role)
            head = f"{c_text.type_name(values.dtype.name)} {name}[{values.size}"
            head += f" + {padding}]" if padding else "]"
            self.constants.append(f"static const {head} = {c_text.initializer(values)};")
            self.flash_bytes[self._layer] += (values.size + padding) * values.itemsize
        return self._arrays[key]

    def _define(self, value: Struct | list[Struct], role: str) -> str:
        """Writes a struct, or an array of them, as a constant. Returns its address."""
        name = self._name(role)
        if isinstance(value, Struct):
            self.constants.append(f"static const {value.type} {name} = {self._struct(value)};")
            return f"&{name}"
        entries = c_text.braced(map(self._struct, value))
        self.constants.append(f"static const {value[0].type} {name}[] = {entries};")
        return name

    def _struct(self, struct: Struct) -> str:
        self.used.add(struct.type)
        types = library.fields_of(struct.type)
        assert types.keys() == struct.fields.keys(), struct.type
        fields = (
            (name, self._field(name, type, struct.fields[name])) for name, type in types.items()
        )
        return c_text.braced(f"/* {name} */ {text}" for name, text in fields)

    def _field(self, name: str, type: str, value: Any) -> str:
        if isinstance(value, Struct) and value.type == type:
            return self._struct(value)
        if isinstance(value, Tensor):
            return self._layout(value)
        is_axes = isinstance(value, list) and not isinstance(value[0], Struct)
        self.flash_bytes[self._layer] += 4 * self.most_axes if is_axes else 4
        if is_axes:
            return c_text.braced(map(str, value))
        if isinstance(value, Struct | list):
            return self._define(value, name)
        if isinstance(value, Buffer):
            return self._address(value)
        if isinstance(value, str):
            self.used.add(value)
            if library.definitions()[value].file == "floats.c":
                self.layers_with_floats[self._layer] = None
            return value
        return "NULL" if value is None else c_text.literal(value)

    def _layout(self, tensor: Tensor) -> str:
        buffer, pieces, size = tensor.buffer, "NULL", 0
        if len(offsets := self._plan.offsets.get(buffer, ())) > 1:
            pieces = self._array(np.asarray(offsets, np.uint32), "pieces")
            size = self._plan.pieces.size(buffer)
        self.flash_bytes[self._layer] += _LAYOUT_BYTES
        bits, zero_point = f"/* bits */ {buffer.bits}", f"/* zero_point */ {tensor.zero_point}"
        return c_text.braced([pieces, str(size), bits, zero_point])
