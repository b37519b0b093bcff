"""Helpers for writing C sources and headers, shared by plain C and TFLite Micro."""

import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_qdq._export import c_text
from keras_qdq._export.golden import Run
from keras_qdq._export.result import ExportError, Port

_BANNER = "/* Written by keras_qdq. The next export replaces this file. */"
_GUARD = """#if defined({MACRO}_H_) && {MACRO}_H_ != {number}u
#error "Another model has the same C identifiers. Export one of them under another name."
#endif
#ifndef {MACRO}_H_
#define {MACRO}_H_ {number}u"""


def header_fields(
    path: Path, facts: Mapping[str, object], inputs: list[Port], outputs: list[Port]
) -> dict[str, Any]:
    """Returns the fields that every header template has. `facts` and the ports become macros."""
    macro = (name := c_text.identifier(path.stem)).upper()
    facts = {**facts, **port_facts("INPUT", inputs), **port_facts("OUTPUT", outputs)}
    return {
        "banner": _BANNER,
        "guard": _GUARD.format(MACRO=macro, number=zlib.crc32(path.stem.encode())),
        "name": name,
        "MACRO": macro,
        "macros": "\n".join(f"#define {macro}_{key} {value}" for key, value in facts.items()),
    }


def port_facts(role: str, ports: list[Port]) -> dict[str, object]:
    facts: dict[str, object] = {f"{role}_COUNT": len(ports)}
    for n, port in enumerate(ports):
        own = {
            "NAME": c_text.string(port.name),
            "TYPE": c_text.type_name(port.dtype),
            "SHAPE": "{" + ", ".join(map(str, port.shape or (1,))) + "}",
            "SIZE": math.prod(size or 1 for size in port.shape),
        }
        if port.scale:
            own |= {"SCALE": c_text.literal(port.scale), "ZERO_POINT": f"({port.zero_point})"}
        own |= {"BITS": port.num_bits} if port.num_bits else {}
        facts |= {f"{role}_{n}_{key}": value for key, value in own.items()}
    return facts


def golden_arrays(runs: list[Run]) -> dict[str, np.ndarray]:
    """Returns an array for each port, with a row for each run. Keys are suffixes of C names."""
    arrays = {}
    for role, sides in zip(("input", "output"), zip(*runs, strict=True), strict=False):
        for n, values in enumerate(zip(*sides, strict=True)):
            arrays[f"golden_{role}_{n}"] = np.stack(list(map(np.ravel, values)))
    return arrays


def check_replaceable(source: Path) -> None:
    """Raises if `source` or its header would replace a user's file, or reuse an export's names."""
    header = source.with_suffix(".h")
    for path in (header, source):
        if path.exists() and not _is_ours(path):
            raise ExportError(
                f"{str(path)!r} exists and is not an earlier export, so it is not replaced. "
                "Choose another path."
            )
    name = c_text.identifier(header.stem)
    for other in header.parent.glob("*.h"):
        is_alike = c_text.identifier(other.stem).upper() == name.upper()
        if is_alike and other.name != header.name and _is_ours(other):
            raise ExportError(
                f"{other.name!r} in the same folder has the same C identifiers, which start with "
                f"{name!r}. Choose a file name that differs in a letter or a digit."
            )


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_BANNER.encode())


def replace(texts: Mapping[Path, str], scratch: Path) -> None:
    """Writes all texts into the folder `scratch` first, and only then moves them into place."""
    for path, text in texts.items():
        (scratch / path.name).write_text(text)
    for path in texts:
        os.replace(scratch / path.name, path)
