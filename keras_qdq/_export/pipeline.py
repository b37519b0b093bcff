"""From a program to the graph that a writer gets."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from keras_qdq._export.backend import Options, backend_for
from keras_qdq._export.capture.importing import Importer
from keras_qdq._export.capture.probe import CaptureProbe
from keras_qdq._export.program import Program
from keras_qdq._export.result import ExportError
from keras_qdq._graph import Graph
from keras_qdq._graph.passes import find_integer_ops
from keras_qdq._targets.lowering import FloatOp, float_ops, lower
from keras_qdq._targets.target import Unsupported
from keras_qdq.layers._activation_quantizer import steady_ranges

_LAYERS_LISTED = 8
_ONE_AT_A_TIME = threading.RLock()


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Exports take turns, since neither the converters nor our hooks into Keras are thread-safe."""
    with _ONE_AT_A_TIME, tf.device("CPU"), steady_ranges():
        yield


class Lowered(NamedTuple):
    graph: Graph
    output_names: list[str]
    float_ops: list[FloatOp]


def lowered(program: Program, options: Options) -> Lowered:
    """Captures the program, and lowers it for its target. Raises if the target can't run it."""
    target: Any = program.target
    probe = CaptureProbe(program, options.contents)
    trace, names = probe.trace()
    graph = Importer(trace, target, lambda *args: backend_for(target).translate(*args)).run()
    try:
        graph = lower(find_integer_ops(graph, target), target)
    except Unsupported as error:
        raise ExportError(str(error)) from None
    return Lowered(graph, names, float_ops(graph, target))


def finished(program: Program, options: Options) -> Lowered:
    """As `lowered`, with the target's last step applied too."""
    (graph, names, floats), target = lowered(program, options), program.target
    assert target is not None
    integer_io = not floats if options.integer_io is None else options.integer_io
    return Lowered(target.finish(graph, integer_io), names, floats)


def complaint_about(ops: list[FloatOp], cure: str) -> str | None:
    """Returns a message that names the float ops which nothing has asked for, if there are any."""
    unwanted: dict[str, set[str]] = {}
    for name, origin in (op for op in ops if not op.origin.is_float_wanted):
        unwanted.setdefault(origin.layer, set()).add(name)
    if not unwanted:
        return None
    layers = listed({layer: ", ".join(sorted(names)) for layer, names in unwanted.items()})
    return f"These layers would run in float, and no rule or scheme asks for that:{layers}\n{cure}"


def listed(reasons: dict[str, str]) -> str:
    """Returns one line for each of the first few layers."""
    lines = [f"\n  {layer!r}: {reason}" for layer, reason in reasons.items()]
    more = len(lines) - _LAYERS_LISTED
    return "".join(lines[:_LAYERS_LISTED]) + f"\n  and {more} more" * (more > 0)
