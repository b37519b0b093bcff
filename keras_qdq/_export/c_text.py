"""Formats names, strings and arrays as C source."""

import math
import re
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

_LINE_LENGTH = 96
_C_TYPES = {"float32": "float", "bool": "uint8_t", "object": "char* const"}


def identifier(text: str) -> str:
    """Returns `text` as a C identifier. A non-ASCII character is spelled as its code point."""
    spelled = re.sub(r"[^\x00-\x7f]", lambda match: f" u{ord(match[0]):x} ", text)
    name = "_".join(re.findall(r"[A-Za-z0-9]+", spelled))
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def string(text: str) -> str:
    def escaped(byte: int) -> str:
        return chr(byte) if re.match(r"[\w .:/-]", chr(byte), re.ASCII) else f"\\{byte:03o}"

    return '"' + "".join(map(escaped, text.encode())) + '"'


def type_name(dtype: str) -> str:
    return _C_TYPES.get(dtype, f"{dtype}_t")


def literal(value: Any) -> str:
    if isinstance(value, str):
        return string(value)
    if not isinstance(value, float):
        return str(int(value))
    if math.isfinite(value):
        return f"{value:.8e}f"
    return str(value).replace("inf", "infinity").upper()


def declaration(name: str, values: np.ndarray) -> str:
    return f"const {type_name(values.dtype.name)} {name}" + "".join(f"[{n}]" for n in values.shape)


def initializer(values: np.ndarray) -> str:
    if values.ndim > 1:
        return "{\n" + textwrap.indent(",\n".join(map(initializer, values)), "  ") + "\n}"
    numbers = list(map(literal, values.tolist()))
    rows = (", ".join(numbers[start : start + 16]) for start in range(0, len(numbers), 16))
    return "{\n  " + ",\n  ".join(rows) + "\n}"


def braced(entries: Iterable[str]) -> str:
    """Returns an initializer, on one line if it is short, and else with a line for each entry."""
    line = ", ".join(entries := list(entries))
    if len(line) <= _LINE_LENGTH - 24 and "\n" not in line:
        return f"{{{line}}}"
    return "{\n" + textwrap.indent(",\n".join(entries), "  ") + "\n}"


def wrapped(code: str) -> str:
    """Breaks a long statement into lines, after its commas."""
    unbroken = code.replace(" ", "\0").replace(",\0", ", ")
    lines = textwrap.wrap(unbroken, _LINE_LENGTH, subsequent_indent="    ", break_long_words=False)
    return "\n".join(lines).replace("\0", " ")


def mentions(code: str, name: str) -> bool:
    """Returns whether `code` has this identifier outside of its comments."""
    return name in re.findall(r"\w+", re.sub(r"/\*.*?\*/", "", code, flags=re.DOTALL))
