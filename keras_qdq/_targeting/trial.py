"""An export before any training. Only the converter knows which ops a layer comes to."""

import contextlib
import tempfile
from pathlib import Path
from typing import NamedTuple

import keras

from keras_qdq._export.api import (
    backend_for,
    check_float_ops,
    check_size,
    converting,
    write_with_progress,
)
from keras_qdq._export.backend import Options
from keras_qdq._export.checks import KEEP_FLOAT, calls_in
from keras_qdq._export.program import Program
from keras_qdq._export.result import ConversionError, ExportError
from keras_qdq._export.streaming.program import StreamingProgram, stateful_program
from keras_qdq._internals import keras_api
from keras_qdq._running import restoring, switched
from keras_qdq._targeting.abridging import abridged
from keras_qdq._targets import assuming_target
from keras_qdq._targets.target import Target
from keras_qdq.layers._control import layers_of, stateful_layers
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._links import SMALL_INTEGERS
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._recurrence import Recurrence

_FLOAT_CURE = f"If one has 16 bits, try Rule(name, 'int8'). Else replace it, or {KEEP_FLOAT}."
_ALLOW_FLOAT = f"So `export` will need `allow_float=True`, unless you replace each or {KEEP_FLOAT}."


class TrialFile(NamedTuple):
    size_bytes: int
    complaint: str | None
    """It names the layers that would run in float."""


def try_export(model: keras.Model, target: Target) -> str | None:
    """Raises if the file can't be written, or does not run. May return a warning."""
    try:
        backend_for(target.format, target)
    except ExportError as error:
        return f"Whether {target.runtime} runs this model was not tried. {error}"
    try:
        check_size(model, target.format)
    except ExportError as error:
        raise _refusal(target, error) from error
    operations = getattr(model, "operations", [])
    with keras_api.forgetting_calls(operations), contextlib.suppress(ValueError):
        # If anything is wrong, the whole model tells what.
        if (short := abridged(model)) and not write_trial(short, target, None).complaint:
            return None
    return write_trial(model, target, model.inputs[0].shape[0] or 1).complaint


def _refusal(target: Target, error: ExportError) -> ValueError:
    return ValueError(f"The target {target.name!r} can't run this model. {error}")


def write_trial(model: keras.Model, target: Target, batch: int | None) -> TrialFile:
    """Ranges that have seen no data are made up. The file is thrown away."""
    backend = backend_for(target.format, target)
    blank = [q for q in layers_of(model, FakeQuant) if q.observes and not q.has_range()]
    with (
        assuming_target(target.name),  # A model may have no layer that holds one.
        switched(layers_of(model, Quantizer), True),
        restoring([quantizer.bounds for quantizer in blank]),
        tempfile.TemporaryDirectory() as folder,
    ):
        for quantizer in blank:
            quantizer.bounds.assign([-1.0, 1.0])
        program = _program_for(model, target, batch)
        path = Path(folder, "trial.tflite" if target.format == "litert" else "trial.onnx")
        try:
            with converting():
                trained = write_with_progress(backend, program, path, Options())
                float_ops = backend.audit(path, trained)
                backend.load(path, program)
                if target.is_microcontroller:
                    check_float_ops(program, float_ops, _FLOAT_CURE)
                    backend.describe(path, program, Options())  # It runs the file, and Vela.
        except ConversionError as error:
            raise ValueError(f"{error.cause} {_cure_for(error, model)}") from error
        except ExportError as error:
            raise _refusal(target, error) from error
        size = path.stat().st_size
    try:
        check_float_ops(program, float_ops, _ALLOW_FLOAT)
    except ExportError as error:
        return TrialFile(size, str(error))
    return TrialFile(size, None)


def _program_for(model: keras.Model, target: Target, batch: int | None) -> Program:
    """One time step, if the target can take no other form or would have to unroll a loop."""
    problem = target.objection_to_sizes(model.inputs)
    if stateful_layers(model):
        return stateful_program(model, None, 1)
    if problem or (layers_of(model, Recurrence) and not target.has_loops):
        try:
            return StreamingProgram(model, None, 1)
        except ExportError as error:
            if problem:
                raise ValueError(f"{problem} Or else stream the model: {error}") from error
    return Program(model, None, batch)


def _cure_for(error: ConversionError, model: keras.Model) -> str:
    for call in calls_in(model):
        dtypes = {x.dtype for x in call.inputs} & set(SMALL_INTEGERS)
        if dtypes and repr(call.operation.name) in error.cause:
            return (
                f"The layer reads {min(dtypes)}. Put the Rescaling, or a cast to float, before it; "
                "or make the input int32, if it holds ids."
            )
    has_free_size = any(None in x.shape[1:] for x in model.inputs)
    return f"{'Give the inputs fixed sizes, or replace' if has_free_size else 'Replace'} the layer."
