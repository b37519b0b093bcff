"""Questions that many tests ask of a quantized model."""

import contextlib
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_qdq as qdq
from keras_qdq._export.program import Program
from keras_qdq.layers._control import layers_of

TESTS = Path(__file__).parent
SOURCES = sorted((TESTS.parent / "keras_qdq").rglob("*.py"))


def module_name(path):
    return ".".join(path.relative_to(TESTS.parent).with_suffix("").parts).removesuffix(".__init__")


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def outputs(model, x, **kwargs):
    return [np.asarray(y) for y in keras.tree.flatten(model(x, **kwargs))]


@contextlib.contextmanager
def switched_off(q):
    qdq.set_quantization(q, False)
    yield
    qdq.set_quantization(q, True)


def assert_same_function(q, model, x):
    """With quantization off, `q` is its source to float rounding."""
    with switched_off(q):
        for ours, theirs in zip(outputs(q, x), outputs(model, x), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


def snr(q, model, x):
    ours, theirs = outputs(q, x)[0], outputs(model, x)[0]
    return 10 * np.log10(np.sum(theirs**2) / np.sum((ours - theirs) ** 2))


def output_step(q):
    """That of the last quantizer, if no other is known."""
    return Program(q, None, None).outputs()[0].step or float(fake_quants(q)[-1].scale)


def reloaded(q, folder):
    q.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras", safe_mode=True)


def archived_model(path):
    if "grouped_query" in path.name and not hasattr(keras.layers, "GroupedQueryAttention"):
        pytest.skip("Keras 3.16 wrote this file, with a class name that 3.15 does not have")
    return keras.saving.load_model(path, safe_mode=True)


def assert_same_bits(ours, theirs):
    for a, b in zip(keras.tree.flatten(ours), keras.tree.flatten(theirs), strict=True):
        np.testing.assert_array_equal(a, b)


def fake_quants(model):
    return layers_of(model, qdq.layers.FakeQuant)


def ranges(model):
    return [np.asarray(layer.range) for layer in fake_quants(model)]


def quantized(model, x, *args, **kwargs):
    q = qdq.quantize_model(model, *args, **kwargs)
    qdq.calibrate(q, x, verbose=0)
    return q


def peak_memory():
    """In MiB. `ru_maxrss` would not do: a new process inherits that from its parent."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def run_python(code, *args, **kwargs):
    """Runs `code` in a new process, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **kwargs)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def chain(shape, *layers, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])
