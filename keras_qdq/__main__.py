"""`python -m keras_qdq` tests and times the native kernels on each GPU, or else on the CPU."""

import argparse
import functools
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_qdq.ops import _devices, _library, _self_test
from keras_qdq.ops._types import FLOAT_TYPES

_SHAPES = [(1, 1), (7, 5), (70, 24), (3, 2052), (16, 28, 28, 64)]
_ROUNDS = 9


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m keras_qdq", description=__doc__)
    parser.add_argument(
        "--shape",
        nargs="+",
        type=_size,
        default=[32, 56, 56, 64],
        help="the shape of the timed tensor",
    )
    shape = parser.parse_args(arguments).shape
    print(_library.build_info())
    library = _library.load()
    if library.ops is None:
        print("No native kernels are loaded, so nothing was tested.")
        return 1
    if _devices.gpus() and not library.has_cuda:
        print("The CUDA kernels are not loaded. Reinstall keras_qdq from source, with nvcc.")
        return 1
    passed = [_check(library.ops, device, shape) for device in _devices.gpus() or ["CPU"]]
    return 0 if all(passed) else 1


def _size(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("a size must be at least 1")
    return int(text)


def _check(ops: Any, device: str, shape: Sequence[int]) -> bool:
    cases = [(case, dtype) for case in _SHAPES for dtype in FLOAT_TYPES]
    try:
        wrong = _self_test.differences(ops, device, cases)
    except tf.errors.OpError as error:
        print(f"{device}: the kernels failed to run: {error.message}")
        return False
    if wrong:
        print(f"{device}: the kernels differ from plain TensorFlow in", *wrong, sep="\n  ")
        return False
    print(f"{device}: the kernels equal plain TensorFlow on {len(cases)} shapes and types.\n")
    print(f"Times on float32{list(shape)}, as multiples of the time of tf.negative:")
    print(f"{'':30}{'native':>8}{'XLA':>8}")
    with tf.device(device):
        x, copy = _self_test.sample(shape, tf.float32), tf.function(tf.negative)
        for name, job in _self_test.jobs(ops, shape, tf.float32).items():
            native = tf.function(job.native, autograph=False)
            portable = tf.function(job.portable, autograph=False, jit_compile=True)
            unit, *times = _medians([functools.partial(f, x) for f in (copy, native, portable)])
            print(f"{name:30}" + "".join(f"{seconds / unit:8.2f}" for seconds in times))
    return True


def _medians(rivals: Sequence[Callable[[], object]]) -> list[float]:
    """Returns the median time of each function.

    The functions take turns, in a new order each round. The first round compiles them, and does not
    count.
    """
    seconds: list[list[float]] = [[] for _ in rivals]
    for turn in range(1 + _ROUNDS):
        for index in random.Random(turn).sample(range(len(rivals)), len(rivals)):
            start = time.perf_counter()
            for _ in range(5):
                rivals[index]()
            tf.test.experimental.sync_devices()
            seconds[index].append(time.perf_counter() - start)
    return [statistics.median(times[1:]) for times in seconds]


if __name__ == "__main__":
    sys.exit(main())
