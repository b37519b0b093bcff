"""`export`: write a draft, audit, verify, and only then move into place."""

import importlib
import itertools
import os
import shutil
import tempfile
import threading
import warnings
from pathlib import Path
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._data import input_batches
from keras_qdq._export import verify as verification
from keras_qdq._export.backend import Backend, FloatOp, Options
from keras_qdq._export.program import Program
from keras_qdq._export.quiet import without_python_logs
from keras_qdq._export.result import ConversionError, ExportError, ExportReport
from keras_qdq._schemes import check_choice, check_flags
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer

_SUFFIXES = {".tflite": "litert", ".onnx": "onnx"}
_LAYERS_LISTED = 8
_ONE_AT_A_TIME = threading.RLock()  # The converters are not thread-safe.


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    verify: Any = None,
    allow_float: bool = False,
    format: str | None = None,
    batch_size: int | None = None,
    integer_io: bool | None = None,
    int8_weights: bool = False,
) -> ExportReport:
    """Writes a quantized model with exactly its trained scales, and checks the written file.

    Args:
        model: A trained or calibrated model from `quantize_model`, or one built by hand.
        path: Where to write. A failed export leaves what is there as it was.
        verify: Data, in any form that `predict` takes, to run in the real runtime and compare.
        allow_float: Whether to accept float ops that no rule or scheme asked for.
        format: `"litert"`, `"onnx"` or `"saved_model"`. By default `.tflite` and `.onnx` decide.
        batch_size: A fixed batch size. By default it is free.
        integer_io: LiteRT only. Whether the file takes and returns integers. By default it does
            if it has no float op.
        int8_weights: ONNX only. Stores weights as int8, which is faster, but inexact in ONNX
            Runtime on x86 CPUs without VNNI.

    Raises:
        ExportError: If the file would not compute what was trained.

    Example:

    >>> print(export(q, "model.tflite", verify=x_test))  # doctest: +SKIP
    """
    destination = Path(path)
    format = _format_of(destination, format)
    _check_arguments(model, format, batch_size, integer_io, int8_weights)
    check_flags(allow_float=allow_float)
    allow_float |= format == "saved_model"  # It has no other kind of op.
    backend = cast(Backend, importlib.import_module(f"keras_qdq._export.{format}"))
    batches = iter(() if verify is None else input_batches(model, verify))
    sample = next(batches, None)
    program = Program(model, sample, batch_size)
    program.check_trained()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".qdq-") as folder:
        draft = Path(folder, "draft").with_suffix(destination.suffix)
        with _ONE_AT_A_TIME, without_python_logs(), tf.device("CPU"):
            options = Options(integer_io, int8_weights)
            try:
                trained = backend.write(program, draft, options)
                float_ops = _check_float_ops(program, backend.audit(draft, trained), allow_float)
                runner = backend.load(draft, program)
                agreement = {}
                if sample is not None:
                    batches = itertools.chain([sample], batches)
                    agreement = verification.verify(
                        program, backend, draft, trained, runner, batches
                    )
            except ConversionError as error:
                if batch_size is None and _works_with_a_fixed_batch(backend, model, sample, draft):
                    raise ExportError(f"{error.cause} Export with `batch_size=1`.") from error
                raise
        size = sum(file.stat().st_size for file in (draft, *draft.rglob("*")) if file.is_file())
        _move_into_place(draft, destination)
    report = ExportReport(destination, size, float_ops, **agreement)
    if report.first_mismatch is not None:
        warnings.warn(
            f"The file is up to {report.max_error_steps:.3g} steps off, which is more than "
            f"rounding explains. The first layer that differs is {report.first_mismatch!r}; "
            "Rule(name, None) keeps a layer in float.",
            stacklevel=2,
        )
    return report


def _works_with_a_fixed_batch(
    backend: Backend, model: keras.Model, sample: Any, path: Path
) -> bool:
    """No message of a converter says reliably whether that is the cure, so this tries it."""
    program = Program(model, sample, 1)
    try:
        backend.write(program, path, Options())
        runner = backend.load(path, program)
        if sample is not None:
            runner(program.as_inputs(keras.tree.map_structure(lambda x: x[:1], sample)))
    except ExportError:
        return False
    return True


def _format_of(destination: Path, format: str | None) -> str:
    if format is None and destination.suffix.lower() not in _SUFFIXES:
        raise ExportError(
            "`path` must end in .tflite or .onnx. For a SavedModel folder, pass "
            f"format='saved_model'. Received: path={str(destination)!r}"
        )
    format = format or _SUFFIXES[destination.suffix.lower()]
    check_choice("format", format, (*_SUFFIXES.values(), "saved_model"))
    is_foreign = destination.is_dir() and any(destination.iterdir())
    is_foreign &= not (destination / "saved_model.pb").is_file()
    if (is_foreign or destination.is_file()) if format == "saved_model" else destination.is_dir():
        raise ExportError(
            f"{str(destination)!r} exists and is not an earlier export in this format, so it is "
            "not replaced. Choose another path."
        )
    return format


def _check_arguments(
    model: Any, format: str, batch_size: Any, integer_io: bool | None, int8_weights: bool
) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: model={model!r}")
    if not (layers_of(model, Quantizer) or layers_of(model, Quantized)):
        raise ExportError(
            f"Model {model.name!r} has no quantizers. Export the model that `quantize_model` "
            "returned, after training or calibrating it."
        )
    if batch_size is not None and not (isinstance(batch_size, int | np.integer) and batch_size > 0):
        raise ValueError(f"`batch_size` must be positive or None. Received: {batch_size!r}")
    check_choice("integer_io", integer_io, (None, False, True))
    check_flags(int8_weights=int8_weights)
    if (integer_io and format != "litert") or (int8_weights and format != "onnx"):
        raise ValueError(
            "`integer_io` is an option of LiteRT files, and `int8_weights` one of ONNX files. "
            f"Received: format={format!r}"
        )
    dtypes = {layer.variable_dtype for layer in layers_of(model, keras.Layer) if layer.weights}
    if (others := dtypes - {"float32"}) and format != "saved_model":
        raise ExportError(
            f"The model has {min(others)} weights, and integer runtimes start from float32. Build "
            "it with the float32 policy or a mixed one, and copy the weights with `set_weights`."
        )


def _check_float_ops(program: Program, ops: list[FloatOp], allow_float: bool) -> list[str]:
    blamed = [(op.kind, *program.blame(op.scoped_name)) for op in ops]
    unwanted: dict[str, set[str]] = {}
    for kind, layer, was_asked_for in blamed:
        if not was_asked_for:
            unwanted.setdefault(layer, set()).add(kind)
    if unwanted and not allow_float:
        lines = [f"\n  {layer!r}: {', '.join(sorted(kinds))}" for layer, kinds in unwanted.items()]
        if len(lines) > _LAYERS_LISTED:
            lines[_LAYERS_LISTED:] = [f"\n  and {len(lines) - _LAYERS_LISTED} more"]
        raise ExportError(
            f"These layers would run in float, and no rule or scheme asks for that:{''.join(lines)}"
            "\nPass `allow_float=True` to accept this, or replace the layers. In a hand-built "
            "model, start with a FakeQuant and wrap each layer that computes in Quantized."
        )
    return [f"{layer}: {kind}" for kind, layer, _ in blamed]


def _move_into_place(draft: Path, destination: Path) -> None:
    if not destination.is_dir():
        os.replace(draft, destination)
        return
    old = draft.with_name("old")  # A folder can't be replaced in one step.
    os.replace(destination, old)
    try:
        os.replace(draft, destination)
    except OSError:
        shutil.move(old, destination)
        raise
