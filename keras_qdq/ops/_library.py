"""Loads the native op libraries, and decides for each call whether to use them."""

import contextlib
import functools
import importlib.util
import json
import os
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_qdq._internals import tf_api
from keras_qdq.ops import _devices, _self_test

_CURE = (
    "To compile them, install a C++17 compiler and run, in a checkout of keras_qdq: "
    "pip install 'tensorflow==2.22.*' && pip install --force-reinstall --no-deps ."
)


@dataclass(frozen=True)
class _Library:
    ops: Any = None  # The module of generated op wrappers.
    tensorflow: str | None = None
    has_cuda: bool = False


class _ThreadState(threading.local):
    stock_ops = False
    stock_graphs = False


_thread = _ThreadState()


@contextlib.contextmanager
def stock_ops() -> Iterator[None]:
    """Makes this thread use only stock TensorFlow ops, and none of the native ones."""
    previous, _thread.stock_ops = _thread.stock_ops, True
    try:
        yield
    finally:
        _thread.stock_ops = previous


@contextlib.contextmanager
def stock_graphs() -> Iterator[None]:
    """Works like `stock_ops` for the graphs that this thread builds. Eager calls stay native."""
    previous, _thread.stock_graphs = _thread.stock_graphs, True
    try:
        yield
    finally:
        _thread.stock_graphs = previous


def native_ops(x: tf.Tensor) -> Any:
    """Returns the native ops if they can run on `x` here, or None if the portable ones must."""
    library = load()
    if library.ops is None or _thread.stock_ops:
        return None
    if not tf.executing_eagerly() and (
        _thread.stock_graphs or tf_api.in_xla() or tf_api.in_export()
    ):
        return None
    if _devices.may_be_on_gpu(x) and not _can_serve_gpus():
        return None
    return usable_ops()


def cpu_ops(x: tf.Tensor) -> Any:
    """Works like `native_ops`, for the ops that have no GPU kernel."""
    return None if _devices.may_be_on_gpu(x) else native_ops(x)


def usable_ops() -> Any:
    """Returns the native ops, pinned to the CPU if they can't run on this machine's GPUs."""
    ops = load().ops
    return _devices.OnCpu(ops) if _devices.gpus() and not _can_serve_gpus() else ops


@functools.cache
def _can_serve_gpus() -> bool:
    """Returns whether the CUDA kernels pass the self-test on every GPU.

    Only running them can tell, since the driver may be too old, or may compile them wrongly.
    """
    library = load()
    if not library.has_cuda:
        return False
    for gpu in _devices.gpus():
        try:
            # Another thread is outside of the caller's graph, tapes and strategy.
            with ThreadPoolExecutor(1) as apart:
                wrong = apart.submit(_self_test.differences, library.ops, gpu).result()
        except tf.errors.OpError as error:
            _warn_about_cuda(f"failed on {gpu} ({error.message})")
            return False
        if wrong:
            _warn_about_cuda(f"differ from plain TensorFlow on {gpu}, first in: {wrong[0]}")
            return False
    return True


def build_info() -> dict[str, Any]:
    """Reports whether the compiled CPU and CUDA kernels are in use, and how they were built.

    Returns:
        A dict of `native` (whether the op library is loaded), `simd` (the instruction set that it
        chose for this CPU), `cuda` (whether the GPU kernels are loaded) and `tensorflow` (the
        version that it was built against). `simd` and `tensorflow` are None when unknown.

    Example:
        >>> sorted(qdq.build_info())
        ['cuda', 'native', 'simd', 'tensorflow']
    """
    library = load()
    simd = None
    if library.ops is not None:
        with tf.init_scope():
            simd = tf.get_static_value(library.ops.keras_qdq_simd_target()).decode()
    return {
        "native": library.ops is not None,
        "simd": simd,
        "cuda": library.has_cuda,
        "tensorflow": library.tensorflow,
    }


@functools.cache
def load() -> _Library:
    """Loads the libraries once, as far as `KERAS_QDQ_KERNELS` and this machine allow."""
    choice = os.environ.get("KERAS_QDQ_KERNELS") or "auto"
    if choice not in ("auto", "native", "portable"):
        raise ValueError(
            f"KERAS_QDQ_KERNELS must be 'auto', 'native' or 'portable'. Received: {choice!r}"
        )
    if choice == "portable":
        return _Library()

    folder = _find_folder()
    if folder is None:
        return _do_without(choice, "they were not compiled when the package was installed", None)
    # A mismatch can crash inside dlopen, where nothing can catch it, so compare first.
    built_for = json.loads((folder / "build.json").read_text())["tensorflow"]
    if built_for.split(".")[:2] != tf.__version__.split(".")[:2]:
        reason = f"they were built for TensorFlow {built_for} and this is {tf.__version__}"
        return _do_without(choice, reason, built_for)
    try:
        ops = tf.load_op_library(str(folder / "libkeras_qdq_cpu.so"))
    except tf.errors.OpError as error:
        return _do_without(choice, f"they failed to load ({error.message})", built_for)
    return _Library(ops, built_for, _load_cuda(folder / "libkeras_qdq_cuda.so"))


def _find_folder() -> Path | None:
    """Returns the built libraries' folder, which an editable install has outside the checkout."""
    spec = importlib.util.find_spec("keras_qdq")
    roots = spec.submodule_search_locations if spec else None
    folders = (Path(root, "lib") for root in roots or ())
    return next((folder for folder in folders if (folder / "build.json").exists()), None)


def _load_cuda(path: Path) -> bool:
    if not path.exists() or not tf.test.is_built_with_cuda():
        return False
    try:
        tf.load_op_library(str(path))
    except tf.errors.OpError as error:
        _warn_about_cuda(f"failed to load ({error.message})")
        return False
    return True


def _warn_about_cuda(reason: str) -> None:
    warnings.warn(
        f"keras_qdq's CUDA kernels {reason}. GPU tensors use plain TensorFlow ops instead. "
        "Reinstall keras_qdq from source on this machine, with an nvcc that its driver supports, "
        "and check the result with `python -m keras_qdq`.",
        RuntimeWarning,
        stacklevel=2,
    )


def _do_without(choice: str, reason: str, built_for: str | None) -> _Library:
    problem = f"keras_qdq's native kernels are unavailable: {reason}."
    if choice == "native":
        raise ImportError(f"{problem} KERAS_QDQ_KERNELS=native requires them. {_CURE}")
    warnings.warn(
        f"{problem} Using plain TensorFlow ops, which give the same results more slowly. {_CURE} "
        "(KERAS_QDQ_KERNELS=portable silences this warning.)",
        RuntimeWarning,
        stacklevel=2,
    )
    return _Library(tensorflow=built_for)
