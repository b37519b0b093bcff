"""Builds and runs the C++ programs in custom_ops/tests."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from keras_qdq import ops
from keras_qdq.ops._library import build_info

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("native")]


def build_and_run(program, *emulator):
    out = ROOT / "build" / "kernel_tests" / program  # Apart, since tests may run side by side.
    variables = [f"OUT={out}", f"TENSORFLOW={tf.sysconfig.get_lib()}"]
    subprocess.run(
        ["make", "-j2", "-C", ROOT / "custom_ops/tests", *variables, program], check=True
    )
    # The leak checker needs ptrace, which containers often forbid.
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
    command = [*emulator, out / program]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def assert_passed(run):
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    assert " cases, 0 failures" in run.stdout


def test_every_instruction_set_equals_the_reference():
    run = build_and_run("cpu_test")
    assert_passed(run)
    assert f"target {build_info()['simd']}\n" in run.stdout
    if platform.machine() == "x86_64":
        assert "target SSE2\n" in run.stdout


def test_the_widest_one_passes_the_sanitizers():
    assert_passed(run := build_and_run("cpu_test_sanitized"))
    assert f"target {build_info()['simd']}\n" in run.stdout


@pytest.mark.skipif(
    not all(map(shutil.which, ["aarch64-linux-gnu-g++", "qemu-aarch64"])),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
def test_arm_equals_the_reference_when_emulated():
    assert_passed(run := build_and_run("cpu_test_arm", "qemu-aarch64"))
    assert "target NEON" in run.stdout


def test_the_cuda_source_equals_the_reference_in_one_launch_when_emulated():
    assert_passed(run := build_and_run("cuda_test_emulated"))
    counts = re.findall(r"(?:frozen|observing): (\d+) launch of (\d+) blocks", run.stdout)
    assert len(counts) == 6
    assert all(launches == "1" and int(blocks) >= 256 for launches, blocks in counts)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_program_builds_and_passes_if_there_is_a_gpu():
    run = build_and_run("cuda_test")
    if run.returncode == 77:
        assert run.stdout == "No GPU: nothing was run.\n"
    else:
        assert_passed(run)


def test_the_size_of_the_thread_pool_changes_no_bit():
    script = """
import hashlib, sys
import tensorflow as tf
tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))
from keras_qdq.ops._layer_ops import channel_moments
x = tf.reshape(tf.cast(tf.range(24 * 50_000) % 1009, tf.float32) / 7, [-1, 24])
print(hashlib.sha256(tf.stack(channel_moments(x, 1.0)).numpy()).hexdigest())
"""
    one, three = (subprocess.check_output([sys.executable, "-c", script, n]) for n in "13")
    assert one == three


@pytest.mark.skipif("KERAS_QDQ_TEST_HUGE" not in os.environ, reason="needs 10 GB of memory")
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_more_than_two_billion_elements(axis):
    row = np.float16([-3, 0.3, 1.7, 2] * 256)
    x = tf.concat([tf.broadcast_to(row, [2**21 + 1, 1024]), [row * 4]], 0)
    assert x.shape.num_elements() > 2**31
    y = ops.quantize_and_dequantize(x, num_bits=4, axis=axis)
    # The last row, which lies beyond 2**31, sets the range.
    expected = ops.quantize_and_dequantize(x[-3:], num_bits=4, axis=axis)
    np.testing.assert_array_equal(y[-3:], expected)
    np.testing.assert_array_equal(y[:2], expected[:2])
