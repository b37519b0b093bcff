"""`export`: write a draft, audit, verify, and only then move into place."""

import contextlib
import dataclasses
import importlib
import itertools
import math
import numbers
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._data import labelled_batches
from keras_qdq._export import checks, speed
from keras_qdq._export import verify as verification
from keras_qdq._export.against_float import check_last_measurement
from keras_qdq._export.backend import STANDS_IN, Backend, FloatOp, Options
from keras_qdq._export.program import Program, target_of
from keras_qdq._export.quiet import without_python_logs
from keras_qdq._export.result import ConversionError, ExportError, ExportReport
from keras_qdq._export.streaming.program import StreamingProgram, stateful_program
from keras_qdq._export.streaming.running import describe_states
from keras_qdq._export.trained import Trained
from keras_qdq._progress import weights_progress
from keras_qdq._schemes import check_choice, check_flags
from keras_qdq._targets import assuming_target
from keras_qdq._targets.target import Target
from keras_qdq.layers._activation_quantizer import steady_ranges
from keras_qdq.layers._control import layers_of, stateful_layers
from keras_qdq.layers._exactness import why_inexact
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._storage import stored_bytes
from keras_qdq.layers._weight_quantizer import WeightQuantizer

_C_SUFFIXES = (".cc", ".cpp", ".c")
_SUFFIXES = {".tflite": "litert", ".onnx": "onnx", **dict.fromkeys(_C_SUFFIXES, "litert")}
_DEFAULT_TARGETS = {"litert": "litert", "onnx": "onnxruntime"}
_FORMATS = ("litert", "onnx", "saved_model")
_LAYERS_LISTED = 8
_LARGEST_FILE = 2**31 - 2**24  # FlatBuffers and protobuf count in 31 bits. The graph needs some.
_ALLOW_FLOAT = (
    "Pass `allow_float=True` to accept this, or replace the layers. In a hand-built model, start "
    "with a FakeQuant and wrap each layer that computes in Quantized."
)
_ONE_AT_A_TIME = threading.RLock()  # The converters are not thread-safe.


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    verify: Any = None,
    max_error: float | None = None,
    allow_float: bool = False,
    format: str | None = None,
    batch_size: int | None = None,
    integer_io: bool | None = None,
    int8_weights: bool = False,
    accelerator: str | None = None,
    streaming: bool = False,
) -> ExportReport:
    """Writes a quantized model with exactly its trained scales, and checks the written file.

    A model without a target is written for the one that the suffix names: `"litert"` for `.tflite`,
    `"onnxruntime"` for `.onnx`, and `"micro"` for C source.

    Args:
        model: A trained or calibrated model from `quantize_model`, or one built by hand.
        path: Where to write. A failed export leaves what is there as it was. For a
            microcontroller, `.cc` writes the file as C source, with a `.h` beside it.
        verify: Data, in any form that `predict` or `evaluate` takes, to run in the real runtime.
            The report compares the file with `predict`, where any difference in integer kernels is
            an error, and with the float model. The file is also timed.
        max_error: The largest relative RMS error against float to accept, such as 0.05. By default
            only a ruined model is refused, and `float("inf")` writes any. The error is that on the
            `verify` data, or else the one that `calibrate`, `optimize_weights` or `fit` measured.
        allow_float: Whether to accept float ops that no rule or scheme asked for.
        format: `"litert"`, `"onnx"` or `"saved_model"`. By default `.tflite` and `.onnx` decide.
        batch_size: A fixed batch size. By default it is free, or 1 for a microcontroller.
        integer_io: LiteRT only. Whether the file takes and returns integers. By default it does
            if it has no float op.
        int8_weights: ONNX only. Stores weights as int8, which is faster, but inexact in ONNX
            Runtime on x86 CPUs without VNNI.
        accelerator: For the target `"ethos-u"`: Vela's name for the NPU. By default it is
            `"ethos-u55-128"`.
        streaming: Whether to write one time step, with each state as an input and an output. A
            stateful model is always written so.

    Raises:
        ExportError: If the file would not compute what was trained, or if the model is ruined.

    Example:

    >>> print(export(q, "model.tflite", verify=x_test))  # doctest: +SKIP
    """
    destination = Path(path).expanduser()
    format = _format_of(destination, format)
    _check_arguments(model, format, batch_size, integer_io, int8_weights)
    check_flags(allow_float=allow_float, streaming=streaming)
    if max_error is not None and not (isinstance(max_error, numbers.Real) and max_error >= 0):
        raise ValueError(
            f"`max_error` must be a share such as 0.05, or None. Received: max_error={max_error!r}"
        )
    is_source = destination.suffix.lower() in _C_SUFFIXES
    options = Options(integer_io, int8_weights, accelerator)
    has_target = target_of(model) is not None
    with assuming_target("micro" if is_source else _DEFAULT_TARGETS.get(format)):
        _check_target(target := target_of(model), format, is_source, accelerator)
        if target and is_source and not has_target:
            checks.check_model(model, target)
        request = _Request(format, verify, max_error, allow_float, batch_size, streaming, options)
        report = _write(model, destination, request)
    if target and not has_target:
        report = dataclasses.replace(report, assumed_target=target.name)
    if report.first_mismatch is not None:
        warnings.warn(verification.describe_mismatch(report, target), stacklevel=2)
    return report


class _Request(NamedTuple):
    """The arguments of `export`."""

    format: str
    verify: Any
    max_error: float | None
    allow_float: bool
    batch_size: int | None
    streaming: bool
    options: Options


def _write(model: keras.Model, destination: Path, request: _Request) -> ExportReport:
    format, verify, max_error, allow_float, batch_size, streaming, options = request
    target, is_source = target_of(model), destination.suffix.lower() in _C_SUFFIXES
    allow_float |= format == "saved_model"  # It has no other kind of op.
    backend = backend_for(format, target)
    check_size(model, format)
    make_program = _program_for(model, format, streaming)
    batches = iter(() if verify is None else labelled_batches(model, verify))
    first = next(batches, None)
    sample = first and first.inputs
    program = make_program(model, sample, batch_size)
    program.check_trained()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".qdq-") as folder:
        draft = Path(folder, "draft").with_suffix(".tflite" if is_source else destination.suffix)
        with converting():
            try:
                trained = write_with_progress(backend, program, draft, options)
                cure = None if allow_float else _ALLOW_FLOAT
                float_ops = check_float_ops(program, backend.audit(draft, trained), cure)
                runner = backend.load(draft, program)
                last_error = None if first else check_last_measurement(model, max_error)
                facts = backend.describe(draft, program, options)
                reason = _why_not_exact(program, facts["runtime"])
                facts |= {"float_error": last_error, "why_not_exact": reason}
                if isinstance(program, StreamingProgram):
                    facts["states"] = describe_states(program, facts)
                if first:
                    is_exact = bool(target and target.kernels and layers_of(model, FakeQuant))
                    is_exact &= STANDS_IN not in facts["runtime"]
                    facts |= verification.verify(
                        program,
                        backend,
                        draft,
                        trained,
                        runner,
                        itertools.chain([first], batches),
                        is_exact=is_exact,
                        max_error=max_error,
                    )
                    if isinstance(backend, speed.Timed):
                        facts["speed"] = speed.measure_speed(program, backend, draft, sample)
            except ConversionError as error:
                is_free = program.input_specs[0].shape[0] is None
                if is_free and _works_with_a_fixed_batch(
                    backend, make_program(model, sample, 1), sample, draft
                ):
                    raise ExportError(f"{error.cause} Export with `batch_size=1`.") from error
                raise
        size = sum(file.stat().st_size for file in (draft, *draft.rglob("*")) if file.is_file())
        report = ExportReport(destination, size, float_ops, **facts)
        if is_source:
            from keras_qdq._export.micro.firmware import write_firmware

            return write_firmware(draft, program, report, has_golden_runs=bool(first))
        _move_into_place(draft, destination)
        return report


def _why_not_exact(program: Program, runtime: str) -> str | None:
    if program.target is None:
        return "it computes the rounded numbers in float"
    if program.target.kernels is None or STANDS_IN in runtime:
        return f"the arithmetic of {program.target.runtime} was not at hand"
    if not layers_of(program.model, FakeQuant):
        return "its activations are float, and float sums depend on their order"
    steps = (w.step(site) for w in program.wrappers for site in range(w.placement.sites))
    return next((f"in layer {s.path!r} {why}" for s in steps if (why := why_inexact(s))), None)


def backend_for(format: str, target: Target | None) -> Backend:
    name = "micro" if target and target.is_microcontroller else format
    return cast(Backend, importlib.import_module(f"keras_qdq._export.{name}"))


def check_size(model: keras.Model, format: str) -> None:
    if (size := stored_bytes(model)) > _LARGEST_FILE:
        raise ExportError(
            f"The weights of model {model.name!r} take {size:,} bytes, and a file in the format "
            f"{format!r} holds at most {_LARGEST_FILE:,}. Use fewer bits, as the scheme "
            "'weights-int4-g32' does, or export the model in parts."
        )


def write_with_progress(
    backend: Backend, program: Program, path: Path, options: Options
) -> Trained:
    total = sum(math.prod(q.weight_shape) for q in layers_of(program.model, WeightQuantizer))
    with weights_progress(f"Converting {program.model.name!r}", total) as program.on_weights:
        return backend.write(program, path, options)


def _program_for(model: keras.Model, format: str, streaming: bool) -> Callable[..., Program]:
    if format == "saved_model":  # It can keep a state by itself.
        if streaming:
            raise ValueError("`streaming` is an option of LiteRT and ONNX files, and of C source.")
        return Program
    if streaming or stateful_layers(model):
        return StreamingProgram if streaming else stateful_program
    if (target := target_of(model)) and (
        problem := target.objection_to_sizes(getattr(model, "inputs", ()))
    ):
        raise ExportError(f"{problem} For one time step, export with `streaming=True`.")
    return Program


@contextlib.contextmanager
def converting() -> Iterator[None]:
    with _ONE_AT_A_TIME, without_python_logs(), tf.device("CPU"), steady_ranges():
        yield


def _check_target(
    target: Target | None, format: str, is_source: bool, accelerator: str | None
) -> None:
    if target and format != target.format:
        suffix = next(suffix for suffix, name in _SUFFIXES.items() if name == target.format)
        raise ExportError(
            f"The model has the target {target.name!r}, and no other runtime computes what it "
            f"predicts. Export to a {suffix} file, or first call `keras_qdq.set_target` with "
            f"another target or with None. Received: format={format!r}"
        )
    if is_source and not (target and target.is_microcontroller):
        raise ExportError(
            "C source is for the targets 'micro' and 'ethos-u'. Call "
            "`keras_qdq.set_target(model, 'micro')` first, or export to a .tflite file."
        )
    if accelerator is not None and not getattr(target, "npu", None):
        raise ValueError(
            f"`accelerator` is an option of the target 'ethos-u'. Received: {accelerator!r}"
        )


def _works_with_a_fixed_batch(backend: Backend, program: Program, sample: Any, path: Path) -> bool:
    """No message of a converter says reliably whether that is the cure, so this tries it."""
    try:
        backend.write(program, path, Options())
        runner = backend.load(path, program)
        if sample is not None and not isinstance(program, StreamingProgram):
            runner(program.as_inputs(keras.tree.map_structure(lambda x: x[:1], sample)))
    except ExportError:
        return False
    return True


def _format_of(destination: Path, format: str | None) -> str:
    if format is None and destination.suffix.lower() not in _SUFFIXES:
        raise ExportError(
            "`path` must end in .tflite, .onnx or .cc. For a SavedModel folder, pass "
            f"format='saved_model'. Received: path={str(destination)!r}"
        )
    format = format or _SUFFIXES[destination.suffix.lower()]
    check_choice("format", format, _FORMATS)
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
    if integer_io and format != "litert":
        raise ValueError(f"`integer_io` is an option of LiteRT files. Received: format={format!r}")
    if int8_weights and format != "onnx":
        raise ValueError(f"`int8_weights` is an option of ONNX files. Received: format={format!r}")
    dtypes = {layer.variable_dtype for layer in layers_of(model, keras.Layer) if layer.weights}
    if (others := dtypes - {"float32"}) and format != "saved_model":
        raise ExportError(
            f"The model has {min(others)} weights, and integer runtimes start from float32. Build "
            "it with the float32 policy or a mixed one, and copy the weights with `set_weights`."
        )


def check_float_ops(program: Program, ops: list[FloatOp], cure: str | None) -> list[str]:
    """Lists them. With a `cure` to name, it raises for those that nothing asked for."""
    ops = [op for op in ops if not program.prepares_input(op.scoped_name)]
    blamed = [(op.kind, *program.blame(op.scoped_name)) for op in ops]
    unwanted: dict[str, set[str]] = {}
    for kind, layer, was_asked_for in blamed:
        if not was_asked_for:
            unwanted.setdefault(layer, set()).add(kind)
    if unwanted and cure:
        lines = [f"\n  {layer!r}: {', '.join(sorted(kinds))}" for layer, kinds in unwanted.items()]
        if len(lines) > _LAYERS_LISTED:
            lines[_LAYERS_LISTED:] = [f"\n  and {len(lines) - _LAYERS_LISTED} more"]
        raise ExportError(
            f"These layers would run in float, and no rule or scheme asks for that:{''.join(lines)}"
            f"\n{cure}"
        )
    return [f"{layer}: {kind}" for kind, layer, _ in blamed]


def _move_into_place(draft: Path, destination: Path) -> None:
    if not destination.is_dir():
        os.replace(draft, destination)
        return
    _keep_foreign_files(destination, draft)
    old = draft.with_name("old")  # A folder can't be replaced in one step.
    os.replace(destination, old)
    try:
        os.replace(draft, destination)
    except OSError:
        shutil.move(old, destination)
        raise


def _keep_foreign_files(old: Path, new: Path) -> None:
    """Copies into a new SavedModel all that the user has put into the old one."""

    def are_replaced(folder: str, names: list[str]) -> list[str]:
        twin = new / Path(folder).relative_to(old)
        return [n for n in names if (twin / n).is_file() or n.startswith("variables.data-")]

    shutil.copytree(old, new, symlinks=True, ignore=are_replaced, dirs_exist_ok=True)
