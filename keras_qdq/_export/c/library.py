"""Splits the C files in `kernels/` into definitions, so that an export takes only those it uses."""

import functools
import importlib.resources
import re
from typing import NamedTuple

_HEADERS = ("tensors.h", "packing.h", "windows.h", "linear.h", "lines.h")
"""The headers in dependency order. The `.c` files come after all of them."""
_DEFINED_NAME = re.compile(r"^(?:static [^(]*?(\w+)\(|\} (\w+);|#define (\w+) \d+\Z)", re.MULTILINE)
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)


class Definition(NamedTuple):
    """A function, a type or a macro, with the comment before it. A blank line ends it."""

    file: str
    text: str


def _paragraphs(file: str) -> list[str]:
    text = (importlib.resources.files(__package__) / "kernels" / file).read_text()
    return re.split(r"\n\n(?=\S)", text.strip())


@functools.cache
def definitions() -> dict[str, Definition]:
    """Returns all definitions by name, in an order that compiles."""
    folder = importlib.resources.files(__package__) / "kernels"
    sources = sorted(path.name for path in folder.iterdir() if path.name.endswith(".c"))
    return {
        match[match.lastindex or 0]: Definition(file, text)
        for file in (*_HEADERS, *sources)
        for text in _paragraphs(file)
        if "An exported source defines" not in text and (match := _DEFINED_NAME.search(text))
    }


def choice_of_loops() -> str:
    """Returns the preprocessor lines that choose the inner loops for the CPU core."""
    return next(text for text in _paragraphs(_HEADERS[0]) if "#define USES_HELIUM" in text)


def used_by(names: set[str]) -> list[str]:
    """Returns the names of these definitions and of all their dependencies, in order."""
    known = definitions()
    pending = list(used := names & known.keys())
    for name in pending:
        words = set(re.findall(r"\w+", _COMMENT.sub("", known[name].text)))
        pending += (new := (words & known.keys()) - used)
        used |= new
    return [name for name in known if name in used]


@functools.cache
def fields_of(struct: str) -> dict[str, str]:
    """Returns the type of each field of a struct, in declaration order.

    The order matters because the source also compiles as C++, without designated initializers.
    """
    body = _COMMENT.sub("", definitions()[struct].text)
    found = re.findall(r"^  (?:const )?(\w+)\*? (?:\(\*)?(\w+)", body, re.MULTILINE)
    return {field: type for type, field in found}
