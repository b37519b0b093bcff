"""Captures a program as a graph, and lowers that graph for a writer."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_qdq._export.backend import Contents, Options
from keras_qdq._export.capture.hook import CaptureHook
from keras_qdq._export.capture.importing import Importer
from keras_qdq._export.program import Program
from keras_qdq._export.result import ExportError
from keras_qdq._graph.graph import Graph, Shape, Value
from keras_qdq._graph.passes import find_integer_ops
from keras_qdq._graph.passes.example_shapes import example_shapes
from keras_qdq._progress import weights_progress
from keras_qdq._targets.lowering import FloatOp, float_ops, lower
from keras_qdq._targets.target import Unsupported
from keras_qdq.layers._activation_quantizer import steady_ranges
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._weight_quantizer import WeightQuantizer

_ONE_AT_A_TIME = threading.RLock()
_EXAMPLE_SIZES = (1, 32, 64, 256, 8, 1024, 16384)
"""The sizes that are tried, in this order, for a free axis other than the batch."""


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Sets up an export: on the CPU, with steady ranges, and one export at a time.

    Neither the converters nor our hooks into Keras are thread-safe.
    """
    with _ONE_AT_A_TIME, tf.device("CPU"), steady_ranges():
        yield


@contextlib.contextmanager
def showing_progress(program: Program) -> Iterator[None]:
    """Shows a progress bar while a file is written. It counts weights, as rounding them is slow."""
    total = sum(math.prod(q.weight_shape) for q in layers_of(program.model, WeightQuantizer))
    with weights_progress(f"Converting {program.model.name!r}", total) as program.on_weights:
        yield
    program.on_weights = lambda count: None


def captured(program: Program, options: Options) -> tuple[Graph, list[str]]:
    """Returns the graph with its integer ops, and the names of its outputs."""
    target: Any = program.target
    trace, names = CaptureHook(program, options.contents).trace()
    return find_integer_ops(Importer(trace, target).run(), target), names


def lowered(graph: Graph, program: Program, options: Options) -> tuple[Graph, list[FloatOp]]:
    """Returns the lowered graph and its float ops. Raises if the target lacks an op."""
    target: Any = program.target
    try:
        graph = lower(graph, target)
    except Unsupported as error:
        raise ExportError(str(error)) from None
    floats = float_ops(graph, target)
    if options.contents is not Contents.STRUCTURE:  # A mere check can skip `target.finish`.
        integer_io = not floats if options.integer_io is None else options.integer_io
        graph = target.finish(graph, integer_io)
    return graph, floats


def example_of(graph: Graph, program: Program) -> dict[Value, Shape]:
    """Returns each tensor's shape for some valid input sizes, or {} if no input size is free."""

    def trials() -> Iterator[list[Any]]:
        for size in _EXAMPLE_SIZES:
            yield [
                tuple(n or (size if a else 1) for a, n in enumerate(x.shape)) for x in graph.inputs
            ]
        samples = zip(graph.inputs, program.sample_shapes, strict=False)
        yield [(x.shape[0] or 1, *shape[1:]) for x, shape in samples]

    return example_shapes(graph, trials()) if any(None in x.shape for x in graph.inputs) else {}
