"""The check on a GPU's first use, and the command for users. The CPU stands in for the GPU."""

import dataclasses
import functools
import re
import types
import warnings

import pytest
import tensorflow as tf
from op_cases import assert_equal, op_types

from keras_qdq import __main__ as command
from keras_qdq import ops
from keras_qdq.ops import _devices, _library, _self_test

pytestmark = pytest.mark.usefixtures("native")


def rounded(x):
    return ops.fake_quantize(x, 1.0, 0, quant_min=-8, quant_max=7)


def off_by_a_bit(op):
    def faulty(*args, **kwargs):
        first, *others = tf.nest.flatten(op(*args, **kwargs))
        return [first * 1.001, *others] if others else first * 1.001

    return faulty


def failing(_):
    def faulty(*args, **kwargs):
        raise tf.errors.InternalError(None, None, "the driver is too old")

    return faulty


def with_fault(name, fault):
    real = _library.load().ops
    return types.SimpleNamespace(**{**vars(real), name: fault(getattr(real, name))})


@pytest.fixture
def gpu(monkeypatch):
    def install(**fields):
        library = dataclasses.replace(_library.load(), **{"has_cuda": True, **fields})
        untried = functools.cache(_library._can_serve_gpus.__wrapped__)
        monkeypatch.setattr(_library, "load", lambda: library)
        monkeypatch.setattr(_library, "_can_serve_gpus", untried)
        monkeypatch.setattr(_devices, "gpus", lambda: ["CPU:0"])

    return install


def test_sound_kernels_are_tried_once_and_outside_the_callers_graph(gpu, monkeypatch):
    calls, differences = [], _self_test.differences
    monkeypatch.setattr(_self_test, "differences", lambda *a: calls.append(a) or differences(*a))
    gpu()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        traced = tf.function(lambda x: rounded(rounded(x))).get_concrete_function(tf.ones(2))
    assert {name for name in op_types(traced) if "KerasQdq" in name} == {"KerasQdqSnap"}
    assert len(calls) == 1


@pytest.mark.parametrize(
    "name",
    [
        "quantize",
        "snap",
        "snap_grad",
        "channel_moments",
        "finite_bounds",
        "quantize_and_dequantize_v4",
        "quantize_and_dequantize_v4_grad",
    ],
)
def test_a_fault_in_any_kernel_is_found(name):
    faulty = with_fault(f"keras_qdq_{name}", off_by_a_bit)
    assert _self_test.differences(faulty, "CPU", _self_test.SMALL_CASES[:1])


@pytest.mark.parametrize(
    ("fault", "message"), [(off_by_a_bit, "differ .* frozen"), (failing, "driver is too old")]
)
def test_unsound_kernels_give_way_to_the_twin_with_one_warning(fault, message, gpu):
    gpu(ops=with_fault("keras_qdq_quantize", fault))
    with pytest.warns(RuntimeWarning, match=message) as caught:
        traced = tf.function(lambda x: rounded(rounded(x))).get_concrete_function(tf.ones(2))
    assert len(caught) == 1
    assert "KerasQdqSnap" not in op_types(traced)
    assert_equal(traced(tf.constant([0.4, 2.6])), [0, 3])


def test_without_gpu_kernels_cpu_tensors_stay_native_and_on_the_cpu(gpu):
    @tf.function
    def gradient(x):
        with tf.device("CPU"):
            x = tf.identity(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = rounded(x)
        return tape.gradient(y, x)

    gpu(has_cuda=False)
    assert "KerasQdqSnap" not in op_types(tf.function(rounded).get_concrete_function(tf.ones(2)))
    nodes = gradient.get_concrete_function(tf.ones(2)).graph.get_operations()
    on_cpu = [node.type for node in nodes if "KerasQdq" in node.type and "CPU" in node.device]
    assert on_cpu == ["KerasQdqSnap", "KerasQdqSnapGrad"]
    assert_equal(gradient(tf.constant([0.4, 9])), [1, 0])


@pytest.mark.slow
def test_the_command_tests_and_times_every_job(capsys):
    assert command.main(["--shape", "8", "16"]) == 0
    printed = capsys.readouterr().out
    assert "the kernels equal plain TensorFlow" in printed
    timed = re.findall(r"^(.*?) +\d+\.\d\d +\d+\.\d\d$", printed, re.MULTILINE)
    assert timed == list(_self_test.jobs(None, [1], tf.float32))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (lambda: {"ops": None}, "nothing was tested"),
        (lambda: {"has_cuda": False}, "Reinstall"),
        (lambda: {"ops": with_fault("keras_qdq_quantize", failing)}, "driver is too old"),
        (lambda: {"ops": with_fault("keras_qdq_snap", off_by_a_bit)}, "  fake_quantize (float32"),
    ],
)
def test_the_command_fails_and_says_why(fields, message, gpu, capsys, monkeypatch):
    monkeypatch.setattr(command, "_SHAPES", [(7, 5)])
    gpu(**fields())
    assert command.main([]) == 1
    assert message in capsys.readouterr().out
