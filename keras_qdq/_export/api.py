"""`export`: write a draft, load it, verify it, and only then move into place."""

import contextlib
import dataclasses
import itertools
import numbers
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_qdq._data import labelled_batches
from keras_qdq._export import checks
from keras_qdq._export import verify as verification
from keras_qdq._export.against_float import check_last_measurement
from keras_qdq._export.backend import (
    FOLDER_MARKS,
    STANDS_IN,
    Draft,
    Options,
    backend_for,
    weights_beside,
)
from keras_qdq._export.generation import writing as generation
from keras_qdq._export.golden import write_json
from keras_qdq._export.made_up_inputs import run_once
from keras_qdq._export.pipeline import exporting, showing_progress
from keras_qdq._export.program import Program, target_of
from keras_qdq._export.result import ExportError, ExportReport
from keras_qdq._export.speed import measure_speed
from keras_qdq._export.streaming.program import StreamingProgram, describe_states, stateful_program
from keras_qdq._graph.spilling import spilling_into
from keras_qdq._schemes import check_choice, check_flags
from keras_qdq._targets import BY_FORMAT, assuming_target, on_this_machine
from keras_qdq._targets.target import Target
from keras_qdq.layers._control import layers_of, stateful_layers
from keras_qdq.layers._exactness import why_inexact
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer

_C_SUFFIXES = (".cc", ".cpp", ".c")
_SUFFIXES = {".tflite": "litert", ".onnx": "onnx", ".c": "c", ".cc": "litert", ".cpp": "litert"}
_SUFFIXES[".litertlm"] = "litertlm"
"""The format that each suffix names. For C source, a model's own target has the last word."""
_MODEL_INSIDE = {"litertlm": "litert", "onnxruntime-genai": "onnx"}
"""The formats that only generate text, each with the format of the model that it holds."""
_STALE = ("variables.data-", "fingerprint.pb")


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
    int8_weights: bool | None = None,
    accelerator: str | None = None,
    streaming: bool = False,
    golden: bool = False,
    context_length: int | None = None,
    chat_template: str | bool | None = None,
) -> ExportReport:
    """Writes a quantized model with exactly its trained scales, and checks the written file.

    A model without a target is written for the one that the suffix names: `"litert"` for `.tflite`
    and `.litertlm`, `"onnxruntime"` for `.onnx`, `"c"` for `.c`, and `"micro"` for `.cc`.

    Args:
        model: A trained or calibrated model from `quantize_model`, or one built by hand.
        path: Where to write. A failed export leaves what is there as it was. For a
            microcontroller, `.c` or `.cc` writes C source, with a `.h` beside it.
        verify: Data, in any form that `predict` or `evaluate` takes, to run in the real runtime.
            The report compares the file with `predict`, where any difference in integer kernels is
            an error, and with the float model. For that, `predict` has the arithmetic of this
            machine's CPU, so each target verifies on x86 and on ARM. The file is also timed.
            With `context_length` it takes prompts, from which the runtime generates.
        max_error: The largest relative RMS error against float to accept, such as 0.05. By default
            only a ruined model is refused, and `float("inf")` writes any. The error is that on the
            `verify` data, or else the one that `calibrate`, `optimize_weights` or `fit` measured.
        allow_float: Whether to accept float ops that no rule or scheme asked for.
        format: `"litert"`, `"litertlm"`, `"onnx"` or `"c"`; or for a folder, `"saved_model"` or
            `"onnxruntime-genai"`. By default the suffix decides.
        batch_size: A fixed batch size. By default it is free, or 1 for a microcontroller.
        integer_io: For LiteRT and plain C: whether the file takes and returns integers. By default
            it does if it has no float op.
        int8_weights: ONNX only. True stores int8 weights, which are fast, but inexact on an x86 CPU
            without VNNI. False stores uint8 ones, which are exact everywhere. By default a file for
            a target lets ONNX Runtime choose as it loads, and any other file has uint8.
        accelerator: For the target `"ethos-u"`: Vela's name for the NPU. By default it is
            `"ethos-u55-128"`.
        streaming: Whether to write one time step, with each state as an input and an output. A
            stateful model is always written so.
        golden: Whether to write random inputs with their right outputs, so that a device can test
            itself. They go into `<path>.golden.json`. C source holds them itself; for
            TFLite Micro, along with the result of each layer.
        context_length: For a language model: the most tokens of a prompt and its answer together.
            With it, the file generates text with a cache of keys and values. The formats
            `"litertlm"` and `"onnxruntime-genai"` need it, and `"litert"` takes it.
        chat_template: The Jinja text of the model's chat template, or False for none. By default
            it is the format whose markers are in the vocabulary: ChatML, Gemma's or Llama 3's.

    Raises:
        ExportError: If the file would not compute what was trained, or if the model is ruined.

    Example:

    >>> print(export(q, "model.tflite", verify=x_test))  # doctest: +SKIP
    """
    destination = Path(path).expanduser()
    _check_model(model)
    format = _format_of(destination, format, target_of(model))
    options = Options(integer_io, int8_weights, accelerator)
    _check_arguments(model, format, batch_size, options)
    check_flags(allow_float=allow_float, streaming=streaming, golden=golden)
    if golden and format == "saved_model":
        raise ValueError("`golden` is an option of LiteRT and ONNX files, and of C source.")
    if max_error is not None and not (isinstance(max_error, numbers.Real) and max_error >= 0):
        raise ValueError(
            f"`max_error` must be a share such as 0.05, or None. Received: max_error={max_error!r}"
        )
    if generates := context_length is not None or format in _MODEL_INSIDE:
        unused = {"batch_size": batch_size, "streaming": streaming, "golden": golden}
        unused |= {"integer_io": integer_io, "int8_weights": int8_weights}
        generation.check_arguments(format, context_length, chat_template, **unused)
    elif chat_template is not None:
        raise ValueError("`chat_template` is for a file that generates. Pass `context_length` too.")
    is_source, has_target = destination.suffix.lower() in _C_SUFFIXES, bool(target_of(model))
    inner = _MODEL_INSIDE.get(format, format)
    assumed = (
        None if has_target else BY_FORMAT.get("firmware" if is_source and format != "c" else inner)
    )
    with assuming_target(assumed):
        target = target_of(model)
        if generates:
            generation.check_target(target, format, inner)
        _check_target(target, inner, is_source, options)
        if is_source and not has_target:
            checks.check_model(model, target)
        checks.check_size(model, target)
        if generates:
            with _drafting(destination) as folder:
                report = generation.write_and_check(
                    model,
                    file := folder / destination.name,
                    format,
                    context_length=context_length or 0,
                    chat_template=chat_template,
                    verify=verify,
                    max_error=max_error,
                    allow_float=allow_float,
                )
                _move_into_place(file, destination)
            return dataclasses.replace(report, path=destination, assumed_target=assumed)
        make_program = _program_for(model, format, streaming)
        batches = iter(() if verify is None else labelled_batches(model, verify))
        first = next(batches, None)
        program = make_program(model, first and first.inputs, batch_size)
        program.check_trained()
        with _drafting(destination) as folder:
            # An ONNX file may name a second one after itself, so the draft has its final name.
            file = folder / (f"draft{_suffix_of(format)}" if is_source else destination.name)
            draft = write_draft(program, file, options)
            if target and not allow_float:  # A SavedModel is all float.
                checks.refuse_float_ops(draft.float_ops)
            data = first and itertools.chain([first], batches)
            report = _check(draft, destination, data, max_error)
            report = dataclasses.replace(report, assumed_target=assumed)
            if is_source:
                write_firmware = backend_for(target).write_firmware
                report = write_firmware(draft, report, golden or bool(first), golden)
            else:
                report = write_json(draft, report) if golden else report
                _move_into_place(file, destination)
    if report.first_mismatch is not None:
        warnings.warn(verification.describe_mismatch(report, target), stacklevel=2)
    return report


@contextlib.contextmanager
def _drafting(destination: Path) -> Iterator[Path]:
    """Yields a temporary folder, from which a file moves to `destination` in one step."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary = tempfile.TemporaryDirectory(dir=destination.parent, prefix=".qdq-")
    with temporary as folder, exporting(), spilling_into(Path(folder)):
        yield Path(folder)


def write_draft(program: Program, path: Path, options: Options) -> Draft:
    with showing_progress(program):
        draft: Draft = backend_for(program.target).write(program, path, options)
    return draft


def _check(draft: Draft, destination: Path, batches: Any, max_error: float | None) -> ExportReport:
    """Runs the file in its runtime: on the batches if there are any, and else once on zeros."""
    program, backend = draft.program, backend_for(draft.program.target)
    runner = backend.load(draft, saves_memory=not batches)
    float_error = None if batches else check_last_measurement(program.original, max_error)
    facts: dict[str, Any] = {"float_error": float_error, "runtime": backend.RUNTIME}
    facts["target"] = program.target and program.target.name
    facts |= backend.describe(draft) if hasattr(backend, "describe") else {}
    reason = _why_no_layer_is_exact(program, facts["runtime"])
    steps = (w.step(site) for w in program.wrappers for site in range(w.placement.sites))
    in_layers = (f"in layer {step.path!r} {why}" for step in steps if (why := why_inexact(step)))
    facts["why_not_exact"] = reason or next(in_layers, None)
    if isinstance(program, StreamingProgram):
        facts["states"] = describe_states(program, draft)
    if batches:
        first, is_exact = next(batches), not reason
        batches = itertools.chain([first], batches)
        local = on_this_machine(program.target)
        facts |= {"verified_target": local.name, "cpu": local.cpu} if local else {}
        with assuming_target(local and local.name):
            facts |= verification.verify(draft, runner, batches, is_exact, max_error)
        if hasattr(backend, "one_inference"):
            facts["speed"] = measure_speed(draft, backend, first.inputs)
    elif "arena_bytes" not in facts:  # Finding that has run the file already.
        run_once(draft, runner)
    return ExportReport(destination, draft.size_bytes, **draft.facts(), **facts)


def _why_no_layer_is_exact(program: Program, runtime: str) -> str | None:
    if program.target is None:
        return "it computes the rounded numbers in float"
    if program.target.kernels is None or STANDS_IN in runtime:
        return f"the arithmetic of {program.target.runtime} was not at hand"
    if not layers_of(program.model, FakeQuant):
        return "its activations are float, and float sums depend on their order"
    return None


def _program_for(model: keras.Model, format: str, streaming: bool) -> Callable[..., Program]:
    if format == "saved_model":  # It can keep a state by itself.
        if streaming:
            raise ValueError("`streaming` is an option of LiteRT and ONNX files, and of C source.")
        return Program
    if streaming or stateful_layers(model):
        return StreamingProgram if streaming else stateful_program
    target = target_of(model)
    if target and (problem := target.objection_to_sizes(getattr(model, "inputs", ()))):
        raise ExportError(f"{problem} For one time step, export with `streaming=True`.")
    return Program


def _check_target(target: Target | None, format: str, is_source: bool, options: Options) -> None:
    if is_source and not (target and target.has_firmware):
        raise ExportError(
            "C source is for the targets 'micro', 'ethos-u' and 'c'. Call "
            "`keras_qdq.set_target(model, 'c')` first, or export to a .tflite file."
        )
    if target and format != target.format:
        raise ExportError(
            f"The model has the target {target.name!r}, and no other runtime computes what it "
            f"predicts. Export to a {_suffix_of(target.format)} file, or first call "
            f"`keras_qdq.set_target` with another target or with None. Received: format={format!r}"
        )
    if (accelerator := options.accelerator) is not None and not (target and target.npu):
        raise ValueError(
            f"`accelerator` is an option of the target 'ethos-u'. Received: {accelerator!r}"
        )


def _suffix_of(format: str) -> str:
    return next(suffix for suffix, name in _SUFFIXES.items() if name == format)


def _format_of(destination: Path, format: str | None, target: Target | None) -> str:
    suffix = destination.suffix.lower()
    if suffix in _C_SUFFIXES and target and target.has_firmware:
        format = format or target.format
    if (format is None and suffix not in _SUFFIXES) or (
        format == "c" and suffix not in _C_SUFFIXES
    ):
        raise ExportError(
            "`path` must end in .tflite, .onnx or .cc, or in .c for plain C, or in .litertlm for "
            "LiteRT-LM. For a folder, pass format='saved_model' or format='onnxruntime-genai'. "
            f"Received: path={str(destination)!r}"
        )
    format = format or _SUFFIXES[suffix]
    check_choice("format", format, ("litert", "onnx", "c", "saved_model", *_MODEL_INSIDE))
    is_foreign = destination.is_dir()
    if format in FOLDER_MARKS:
        is_foreign = is_foreign and any(destination.iterdir())
        is_foreign &= not (destination / FOLDER_MARKS[format]).is_file()
        is_foreign |= destination.is_file()
    if is_foreign:
        raise ExportError(
            f"{str(destination)!r} exists and is not an earlier export in this format, so it is "
            "not replaced. Choose another path."
        )
    return format


def _check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: model={model!r}")
    if not (layers_of(model, Quantizer) or layers_of(model, Quantized)):
        raise ExportError(
            f"Model {model.name!r} has no quantizers. Export the model that `quantize_model` "
            "returned, after training or calibrating it."
        )


def _check_arguments(model: keras.Model, format: str, batch_size: Any, options: Options) -> None:
    if batch_size is not None and not (isinstance(batch_size, int | np.integer) and batch_size > 0):
        raise ValueError(f"`batch_size` must be positive or None. Received: {batch_size!r}")
    check_choice("integer_io", options.integer_io, (None, False, True))
    check_choice("int8_weights", options.int8_weights, (None, False, True))
    if options.integer_io and format not in ("litert", "c"):
        raise ValueError(
            f"`integer_io` is an option of LiteRT files and of C. Received: format={format!r}"
        )
    if options.int8_weights and format != "onnx":
        raise ValueError(f"`int8_weights` is an option of ONNX files. Received: format={format!r}")
    dtypes = {layer.variable_dtype for layer in layers_of(model, keras.Layer) if layer.weights}
    if (others := dtypes - {"float32"}) and format != "saved_model":
        raise ExportError(
            f"The model has {min(others)} weights, and integer runtimes start from float32. Build "
            "it with the float32 policy or a mixed one, and copy the weights with `set_weights`."
        )


def _move_into_place(draft: Path, destination: Path) -> None:
    if not destination.is_dir():
        if weights_beside(draft).exists():
            os.replace(weights_beside(draft), weights_beside(destination))
        os.replace(draft, destination)
        return

    def are_replaced(folder: str, names: list[str]) -> list[str]:
        twin = draft / Path(folder).relative_to(destination)
        return [n for n in names if (twin / n).is_file() or n.startswith(_STALE)]

    # The new folder gets all that the user has put into the old one.
    shutil.copytree(destination, draft, symlinks=True, ignore=are_replaced, dirs_exist_ok=True)
    old = draft.with_name(f"{draft.name}.old")  # A folder can't be replaced in one step.
    os.replace(destination, old)
    try:
        os.replace(draft, destination)
    except OSError:
        shutil.move(old, destination)
        raise
