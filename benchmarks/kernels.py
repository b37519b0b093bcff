"""Times the kernels beside the memory limit, TensorFlow's ops, XLA and, if installed, PyTorch.

    python benchmarks/kernels.py [--seconds 1.5] [--only given found observing gradient]

Prints one Markdown table for each job. Every cell is a multiple of the time of the simplest op that
moves the same memory. Each TensorFlow rival is one call of a traced function, Python included.
"""

import argparse
import importlib.util
import math
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from timing import interleaved_medians

from keras_qdq import layers, raw_ops
from keras_qdq.ops._library import build_info

os.environ.setdefault(
    "OMP_WAIT_POLICY", "PASSIVE"
)  # Or PyTorch's idle threads slow the next rival.
torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
Rivals = dict[str, Callable[[], object]]


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    axis: int | None
    dtype: tf.DType = tf.float32

    def __str__(self) -> str:
        axis = "none" if self.axis is None else self.axis
        return f"{self.dtype.name} | {' x '.join(map(str, self.shape))} | {axis}"


def all_cases() -> list[Case]:
    def around(size: int, channels: int, place: str) -> Case:
        rest = size // channels
        return {
            "first": Case((channels, rest), 0),
            "middle": Case((32, channels, rest // 32), 1),
            "last": Case((rest, channels), 1),
        }[place]

    activations = (32, 56, 56, 64)
    return [
        *(Case((2**power,), None) for power in (12, 16, 20, 23, 26)),
        *(around(2**power, 64, "last") for power in (12, 16, 20, 26)),
        *(
            around(2**22, channels, place)
            for place in ("first", "middle", "last")
            for channels in (3, 17, 1024)
        ),
        *(
            Case(activations, axis, dtype)
            for dtype in (tf.float32, tf.float16, tf.bfloat16, tf.float64)
            for axis in (None, 3)
        ),
    ]


class Jobs:
    """The rivals for each job on one case. The first is the memory limit."""

    def __init__(self, case: Case) -> None:
        self.case, self.axis = case, -1 if case.axis is None else case.axis
        self.x, self.dy = (
            tf.cast(tf.random.stateless_uniform(case.shape, [seed, 0], -4, 4), case.dtype)
            for seed in (0, 1)
        )
        self.channels = [] if case.axis is None else [case.shape[case.axis]]
        self.high = tf.fill(self.channels, tf.constant(3, case.dtype))
        self.low = -self.high
        # TensorFlow has no CPU kernels for the 16-bit types.
        self.stock = case.dtype in (tf.float32, tf.float64)

    def given(self) -> Rivals:
        rivals = self._forward(range_given=True)
        if torch and self.case.dtype == tf.float32:
            x = torch.from_numpy(self.x.numpy())
            rivals["PyTorch"] = lambda: self._torch_op(x)
        return rivals

    def found(self) -> Rivals:
        return self._forward(range_given=False)

    def observing(self) -> Rivals:
        layer = layers.FakeQuant(axis=self.case.axis, dtype=self.case.dtype.name)
        layer(self.x, training=True)
        return {
            "tf.negative": traced(tf.negative, self.x),
            "keras_qdq": traced(lambda x: layer(x, training=True), self.x),
            "XLA": traced(lambda x: layer(x, training=True), self.x, jit_compile=True),
        }

    def gradient(self) -> Rivals:
        def using(module: Any) -> Callable[..., tf.Tensor]:
            return lambda dy, x, low, high: module.QuantizeAndDequantizeV4Grad(
                gradients=dy, input=x, input_min=low, input_max=high, axis=self.axis
            )[0]

        inputs = self.dy, self.x, self.low, self.high
        rivals = {
            "tf.add": traced(lambda dy, x, low, high: dy + x, *inputs),
            "keras_qdq": traced(using(raw_ops), *inputs),
            "XLA": traced(using(raw_ops), *inputs, jit_compile=True),
        }
        if self.stock:
            rivals["TensorFlow"] = traced(using(tf.raw_ops), *inputs)
        if torch and self.case.dtype == tf.float32:
            x = torch.from_numpy(self.x.numpy()).requires_grad_()
            y, dy = self._torch_op(x), torch.from_numpy(self.dy.numpy())
            rivals["PyTorch"] = lambda: torch.autograd.grad(y, x, dy, retain_graph=True)
        return rivals

    def _forward(self, range_given: bool) -> Rivals:
        def using(module: Any) -> Callable[..., tf.Tensor]:
            # V3, because TensorFlow's V2 and V4 refuse a range per axis.
            return lambda x, low, high: module.QuantizeAndDequantizeV3(
                input=x,
                input_min=low,
                input_max=high,
                num_bits=8,
                range_given=range_given,
                axis=self.axis,
            )

        inputs = self.x, self.low, self.high
        rivals = {
            "tf.negative": traced(lambda x, low, high: -x, *inputs),
            "keras_qdq": traced(using(raw_ops), *inputs),
            "XLA": traced(using(raw_ops), *inputs, jit_compile=True),
        }
        if self.stock:
            rivals["TensorFlow"] = traced(using(tf.raw_ops), *inputs)
        return rivals

    def _torch_op(self, x: Any) -> Any:
        assert torch
        if self.case.axis is None:
            return torch.fake_quantize_per_tensor_affine(x, 3 / 127, 0, -128, 127)
        scale, zero = torch.full(self.channels, 3 / 127), torch.zeros(self.channels).int()
        return torch.fake_quantize_per_channel_affine(x, scale, zero, self.axis, -128, 127)


def traced(
    function: Callable[..., tf.Tensor], *inputs: tf.Tensor, jit_compile: bool = False
) -> Callable[[], object]:
    graph = tf.function(lambda *a: function(*a), jit_compile=jit_compile, autograph=False)
    concrete = graph.get_concrete_function(*inputs)
    return lambda: concrete(*inputs)


TITLES = {
    "given": "Known range",
    "found": "Range found in the data",
    "observing": "FakeQuant while observing",
    "gradient": "Gradient",
}


def print_table(job: str, seconds: float) -> None:
    print(f"\n### {TITLES[job]}\n")
    columns: list[str] = []
    for case in all_cases():
        rivals = getattr(Jobs(case), job)()
        if not columns:
            columns = list(rivals)
            print(f"| Type | Shape | Axis | {columns[0]}, ms | {' | '.join(columns[1:])} |")
            print("|---|---|---|" + "--:|" * len(columns))
        huge = math.prod(case.shape) > 2**24
        times = interleaved_medians(
            rivals, seconds=seconds, warmup=1, min_rounds=3 if huge else 5, burst=1 if huge else 4
        )
        limit = times[columns[0]]
        cells = [f"{times[name] / limit:.2f}" if name in times else "" for name in columns[1:]]
        print(f"| {case} | {limit * 1e3:.3f} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=1.5, help="time to spend on each row")
    parser.add_argument("--only", nargs="+", choices=TITLES, default=list(TITLES))
    arguments = parser.parse_args()
    tf.get_logger().setLevel("ERROR")
    cores = len(os.sched_getaffinity(0))
    print(f"{platform.machine()}, {cores} cores, TensorFlow {tf.__version__}, {build_info()}")
    with tf.device("CPU"):
        for job in arguments.only:
            print_table(job, arguments.seconds)


if __name__ == "__main__":
    main()
