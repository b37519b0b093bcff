"""Writing and checking the draft of a file that generates text."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_qdq._decoding.sequences import CannotGenerate
from keras_qdq._export import checks
from keras_qdq._export.backend import Draft
from keras_qdq._export.generation import bundle, signatures
from keras_qdq._export.generation.program import DecoderProgram
from keras_qdq._export.generation.prompts import read_prompts
from keras_qdq._export.generation.text import TextFormat, text_format_of
from keras_qdq._export.generation.verification import Check
from keras_qdq._export.pipeline import showing_progress
from keras_qdq._export.result import ExportError, ExportReport, require_packages
from keras_qdq._targets import BY_FORMAT
from keras_qdq._targets.target import Target

RUNTIMES = {"litert": "LiteRT", "litertlm": "LiteRT-LM", "onnxruntime-genai": "onnxruntime-genai"}
"""The formats that generate, each with its runtime."""
_PACKAGES = {
    "litertlm": ("litert-lm-api", "litert-lm-builder"),
    "onnxruntime-genai": ("onnx", "onnxruntime-genai"),
}


def check_arguments(format: str, context_length: Any, chat_template: Any, **others: Any) -> None:
    """`others` are the options of `export` that have no meaning here."""
    if format not in RUNTIMES:
        raise ValueError(
            "`context_length` asks for a file that generates text. Export to a .litertlm or "
            f".tflite file, or to a folder with format='onnxruntime-genai'. Received: {format=}"
        )
    if not isinstance(context_length, int | np.integer) or context_length < 2:
        raise ValueError(
            "Pass `context_length`, the most tokens of a prompt and its answer together, as in "
            f"context_length=1024. The cache grows with it. Received: {context_length=}"
        )
    is_template = isinstance(chat_template, str) and "messages" in chat_template
    if not (is_template or chat_template is None or chat_template is False):
        raise ValueError(
            "`chat_template` must be the text of a Jinja template over `messages`, or False for "
            f"none, or None to go by the vocabulary. Received: {chat_template=}"
        )
    for name in (name for name, value in others.items() if value):
        raise ValueError(f"`{name}` is no option of a file that generates text. Leave it out.")
    require_packages(f"Export for {RUNTIMES[format]}", *_PACKAGES.get(format, ()))


def check_target(target: Target, format: str, inner_format: str) -> None:
    if (wanted := BY_FORMAT[inner_format]) != target.name.removesuffix("-arm64"):
        raise ExportError(
            f"The model has the target {target.name!r}, and {RUNTIMES[format]} computes as "
            f"{wanted!r} does. Call `keras_qdq.set_target(model, {wanted!r})` first."
        )


def write_and_check(
    model: keras.Model,
    path: Path,
    format: str,
    *,
    context_length: int,
    chat_template: str | bool | None,
    verify: Any,
    max_error: float | None,
    allow_float: bool,
) -> ExportReport:
    try:
        program = DecoderProgram(model, int(context_length))
    except CannotGenerate as error:
        raise ExportError(str(error)) from None
    text = text_format_of(model, chat_template)
    _check_text(model, text, format, chat_template)
    sizes = program.vocabulary_size, program.context_length
    prompts = [] if verify is None else read_prompts(verify, text, *sizes)
    with showing_progress(program):
        draft, numbered = _write(program, text, format, path, is_verified=bool(prompts))
    if not allow_float:
        checks.refuse_float_ops(draft.float_ops)
    facts = Check(program, text, prompts, RUNTIMES[format]).run(path, numbered, max_error)
    facts |= {"runtime": RUNTIMES[format], "target": program.target.name}
    return ExportReport(path, draft.size_bytes, **draft.facts(), **facts)


def _check_text(model: keras.Model, text: TextFormat | None, format: str, template: Any) -> None:
    if template and (format == "litert" or not text):
        raise ValueError(
            "`chat_template` goes with the tokenizer, which a .tflite file or a model without a "
            "preprocessor does not have. Leave it out."
        )
    if format == "litertlm" and not (text and text.stop_ids):
        raise ExportError(
            f"A .litertlm bundle needs a tokenizer with an end token, and model {model.name!r} has "
            "none. Quantize the task with its preprocessor, or export to a .tflite file."
        )


def _write(
    program: DecoderProgram, text: Any, format: str, path: Path, *, is_verified: bool
) -> tuple[Draft, Path | None]:
    """Also returns the copy of a bundle in which tokens are numbers, if `verify` needs one."""
    if format == "onnxruntime-genai":
        from keras_qdq._export.generation import genai

        return genai.write(program, path, text), None
    if format == "litert":
        return signatures.write(program, path), None
    inner = signatures.write(program, path.with_name(f"{path.name}.tflite"))
    bundle.write(program, inner.path, text, path)
    draft = dataclasses.replace(inner, path=path)
    if not is_verified:
        return draft, None
    bundle.write_with_numbers(program, inner.path, numbered := draft.beside("numbered"))
    return draft, numbered
