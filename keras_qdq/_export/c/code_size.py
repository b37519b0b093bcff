"""An estimate of the C kernels' size in flash, since export has no compiler for the board.

The figures are a least-squares fit to 142 models, compiled for a Cortex-M4 by GCC 12.2 at -O2.
Nine in ten were within 1 kB. tests/arm/test_cortex_m.py fails if they no longer hold.
"""

import re

from keras_qdq._export.c import library
from keras_qdq._export.c.source import SourceWriter

_BYTES_PER_STATEMENT = 6
_BYTES_PER_ACCESS = 93
"""The cost of each read or write of a value of any width, which the compiler inlines."""
_BYTES_PER_CALL = 121
_BYTES_FOR_PACKING = 1090


def estimate(source: SourceWriter) -> int:
    used = [library.definitions()[name] for name in library.used_by(source.used)]
    functions = (text for _, text in used if re.search(r"^static (?!inline)", text, re.MULTILINE))
    kernels = "".join(text for file, text in used if file != "tensors.h")
    return (
        _BYTES_PER_STATEMENT * sum(text.count(";") for text in functions)
        + _BYTES_PER_ACCESS * len(re.findall(r"\b(?:Take|Put|Load|Store)\(", kernels))
        + _BYTES_PER_CALL * len(source.calls)
        + _BYTES_FOR_PACKING * (source.has_packed_values and "Unpack(" in kernels)
    )
