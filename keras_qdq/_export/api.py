"""Defines `export`, which writes a draft, verifies it, and only then moves it into place."""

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
from keras_qdq._export.generation.text import tokenizer_files_in
from keras_qdq._export.golden import write_json
from keras_qdq._export.made_up_inputs import run_once
from keras_qdq._export.pipeline import exporting, showing_progress
from keras_qdq._export.program import Program, target_of
from keras_qdq._export.result import C_SUFFIXES, ExportError, ExportReport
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

_SUFFIXES = {".tflite": "litert", ".onnx": "onnx", ".c": "c", ".cc": "litert", ".cpp": "litert"}
_SUFFIXES[".litertlm"] = "litertlm"
"""The format for each suffix. For C source, the model's target overrides this choice."""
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

    If the model has no target, the suffix of `path` chooses one: `"litert"` for `.tflite` and
    `.litertlm`, `"onnxruntime"` for `.onnx`, `"c"` for `.c`, and `"micro"` for `.cc`.

    Args:
        model: A trained or calibrated model from `quantize_model`, or one built by hand.
        path: Where to write. A failed export leaves an existing file unchanged. For a
            microcontroller, `.c` or `.cc` writes C source, with a `.h` beside it.
        verify: Data, in any form that `predict` or `evaluate` takes, to run in the real runtime.
            The file is compared with `predict` and with the float model, and is timed. Any
            difference from `predict` in an integer kernel is an error. During the comparison,
            `predict` uses the arithmetic of this machine's CPU, so every target can be verified on
            both x86 and ARM. With `context_length`, pass prompts for the runtime to continue.
        max_error: The largest relative RMS error to accept against the float model, such as 0.05.
            By default only a model that quantization has ruined is refused. `float("inf")` accepts
            any model. The error is measured on the `verify` data. Without `verify`, the error that
            `calibrate`, `optimize_weights` or `fit` last measured is used.
        allow_float: Whether to accept float ops that no rule or scheme asked for.
        format: `"litert"`, `"litertlm"`, `"onnx"` or `"c"`; or for a folder, `"saved_model"` or
            `"onnxruntime-genai"`. By default the suffix decides.
        batch_size: A fixed batch size. By default the file takes any batch size, or 1 on a
            microcontroller.
        integer_io: For LiteRT and plain C: whether the file takes and returns integers. By default
            a file uses integers if it has no float op.
        int8_weights: ONNX only. True stores int8 weights, which are fast, but inexact on an x86 CPU
            without VNNI. False stores uint8 weights, which are exact everywhere. By default, ONNX
            Runtime chooses when it loads the file; if the model has no target, uint8 is stored.
        accelerator: For the target `"ethos-u"`: Vela's name for the NPU. By default it is
            `"ethos-u55-128"`.
        streaming: Whether to write one time step, with each state as an input and an output. A
            stateful model is always written this way.
        golden: Whether to write random inputs and their expected outputs, so that a device can test
            itself. They go into `<path>.golden.json`, or for C source into the source itself. C
            source for TFLite Micro also gets the expected result of each layer.
        context_length: For a language model: the maximum number of tokens in a prompt and its
            answer together. If it is given, the file generates text with a key-value cache. It is
            required for the formats `"litertlm"` and `"onnxruntime-genai"`, and optional for
            `"litert"`.
        chat_template: The Jinja text of the model's chat template, or False for none. By default
            the special tokens in the vocabulary choose among ChatML, Gemma's and Llama 3's format.

    Returns:
        An `ExportReport`, which describes the file and the results of its checks. Print it for a
        summary.

    Raises:
        ExportError: If the file would not compute what was trained, or if the model is ruined or
            exceeds `max_error`.
        TypeError: If `model` is not a `keras.Model`.
        ValueError: If an option is invalid, or does not apply to the format or the target.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        >>> x = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
        >>> q = qdq.quantize_model(model, target="litert")
        >>> _ = qdq.calibrate(q, x, verbose=False)
        >>> report = qdq.export(q, "model.tflite", verify=x)
        >>> report.identical_fraction
        1.0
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
        raise ValueError("`chat_template` is for text generation. Pass `context_length` too.")
    is_source, has_target = destination.suffix.lower() in C_SUFFIXES, bool(target_of(model))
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
            # An ONNX file refers to its weights file by name, so the draft has its final name.
            file = folder / (f"draft{_suffix_of(format)}" if is_source else destination.name)
            draft = write_draft(program, file, options)
            if target and not allow_float:  # Only a SavedModel has no target, and it is all float.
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
    """Yields a temporary folder beside `destination`, so that a file can move there atomically."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary = tempfile.TemporaryDirectory(dir=destination.parent, prefix=".qdq-")
    with temporary as folder, exporting(), spilling_into(Path(folder)):
        yield Path(folder)


def write_draft(program: Program, path: Path, options: Options) -> Draft:
    with showing_progress(program):
        draft: Draft = backend_for(program.target).write(program, path, options)
    return draft


def _check(draft: Draft, destination: Path, batches: Any, max_error: float | None) -> ExportReport:
    """Runs the file in its runtime on `batches`, or else once on zeros. Returns the report."""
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
    elif "arena_bytes" not in facts:  # Measuring the arena has already run the file.
        run_once(draft, runner)
    return ExportReport(destination, draft.size_bytes, **draft.facts(), **facts)


def _why_no_layer_is_exact(program: Program, runtime: str) -> str | None:
    if program.target is None:
        return "the file simulates quantization with float ops"
    if program.target.kernels is None or STANDS_IN in runtime:
        return f"the arithmetic of {program.target.runtime} is not available on this machine"
    if not layers_of(program.model, FakeQuant):
        return "its activations are float, and float sums depend on their order"
    return None


def _program_for(model: keras.Model, format: str, streaming: bool) -> Callable[..., Program]:
    if format == "saved_model":  # A SavedModel keeps its state in its own variables.
        if streaming:
            raise ValueError("`streaming` is an option of LiteRT and ONNX files, and of C source.")
        return Program
    if streaming or stateful_layers(model):
        return StreamingProgram if streaming else stateful_program
    target = target_of(model)
    if target and (problem := target.objection_to_sizes(getattr(model, "inputs", ()))):
        raise ExportError(
            f"{problem} To write a file for one time step, export with `streaming=True`."
        )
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
    if suffix in C_SUFFIXES and target and target.has_firmware:
        format = format or target.format
    if (format is None and suffix not in _SUFFIXES) or (format == "c" and suffix not in C_SUFFIXES):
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

    stale = (*_STALE, *tokenizer_files_in(destination))

    def are_replaced(folder: str, names: list[str]) -> list[str]:
        counterpart = draft / Path(folder).relative_to(destination)
        return [n for n in names if (counterpart / n).is_file() or n.startswith(stale)]

    # Keep any files that the user has added to the old folder.
    shutil.copytree(destination, draft, symlinks=True, ignore=are_replaced, dirs_exist_ok=True)
    old = draft.with_name(f"{draft.name}.old")  # A folder can't be replaced atomically.
    os.replace(destination, old)
    try:
        os.replace(draft, destination)
    except OSError:
        shutil.move(old, destination)
        raise
