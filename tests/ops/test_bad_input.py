"""No argument crashes the process: an op raises an error or returns a tensor of the right shape."""

import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from op_cases import DTYPES, assert_equal, examples, generators, gradients, spoil

from keras_qdq import ops, raw_ops
from keras_qdq.ops import _library
from keras_qdq.ops._layer_ops import Affine, IntType, quantize

any_shape = st.lists(st.integers(0, 3), max_size=3)
odd_integers = st.sampled_from([-(2**31), -1, 0, 1, 2, 61, 62, 63, 64, 2**31 - 1])


class Arguments:
    """Draws arguments that are right four times in five, so that every check gets reached."""

    def __init__(self, data):
        self.draw, self.rng = data.draw, data.draw(generators)
        self.dtype = self.draw(st.sampled_from(DTYPES))
        self.real = tf.float64 if self.dtype == tf.float64 else tf.float32
        self.shape = self.draw(any_shape)
        self.axis = self.usually(self.draw(st.integers(-1, len(self.shape) - 1)), odd_integers)
        self.axes = [] if self.axis == -1 else [self.axis]
        self.channels = self.shape[self.axis : self.axis + 1] if self.axis >= 0 else []
        self.bits = self.usually(8, odd_integers)
        self.limits = {"quant_min": self.usually(-8, odd_integers), "quant_max": 7}

    def usually(self, right, wrong):
        return right if self.rng.random() < 0.8 else self.draw(wrong)

    def flag(self):
        return bool(self.rng.integers(2))

    def tensor(self, shape, dtype, sign=1):
        values = sign * self.rng.random(self.usually(shape, any_shape))
        values = spoil(self.rng, values) if self.rng.random() < 0.3 else values
        return tf.cast(values, dtype)

    def x(self):
        return tf.cast(spoil(self.rng, self.rng.normal(size=self.shape)), self.dtype)

    def like_x(self):
        return self.tensor(self.shape, self.dtype)

    def range(self):
        return {
            "input_min": self.tensor(self.channels, self.dtype, sign=-1),
            "input_max": self.tensor(self.channels, self.dtype),
        }

    def grid(self):
        real = self.usually(self.real, st.sampled_from(DTYPES[2:]))
        return {name: self.tensor(self.channels, real) for name in ("scale", "zero_point")}

    def affine(self):
        count = self.usually(self.draw(st.sampled_from([0, 1, 2, 5])), st.integers(0, 6))
        return [self.tensor(self.shape[-1:] * (i != 4), self.real) for i in range(count)]

    def options(self):
        return {"signed_input": self.flag(), "range_given": self.flag()}


def range_calls(a):
    """The arguments of each version, under its suffix."""
    common = {"input": a.x(), **a.range(), "axis": a.axis}
    attributes = {**a.options(), "num_bits": a.bits, "narrow_range": a.flag()}
    return {
        "": {"input": a.x(), **a.options(), "num_bits": a.bits, "input_min": a.rng.normal()},
        "V2": common | attributes,
        "V3": common | attributes | {"num_bits": tf.fill(a.usually([], any_shape), a.bits)},
        "V4": common | attributes,
        "V4Grad": common | {"gradients": a.like_x()},
    }


def public_calls(a):
    axis = a.axis if a.flag() else None
    yield ops.quantize_and_dequantize, {"x": a.x(), "axis": axis, "num_bits": a.bits}
    yield ops.fake_quantize, {"x": a.x(), **a.grid(), **a.limits, "axis": axis}
    for version, arguments in range_calls(a).items():
        yield getattr(raw_ops, f"QuantizeAndDequantize{version}"), arguments


def native_calls(a):
    """The native ops themselves, without the checks that Python makes first."""
    native = _library.load().ops
    for version, arguments in range_calls(a).items():
        yield getattr(native, f"KerasQdqQuantizeAndDequantize{version}"), arguments
    common = {"x": a.x(), **a.limits, "axis": a.usually(a.axes, st.just([0, 1]))}
    common["gradient"] = a.draw(st.sampled_from(["identity", "mask", "learned"]))
    yield native.KerasQdqSnap, common | a.grid() | {"strict": a.flag()}
    yield native.KerasQdqSnapGrad, common | a.grid() | {"dy": a.like_x(), "affine": a.affine()}
    bounds = [
        a.tensor([2, *a.channels], tf.float32) for _ in range(a.usually(2, st.integers(1, 3)))
    ]
    flags = {name: a.tensor([], tf.float32) for name in ("enabled", "observe")}
    state = {"bounds": bounds[0], "shared": bounds[1:], "affine": a.affine(), **flags}
    yield native.KerasQdqQuantize, common | state | {"symmetric": a.flag()}
    yield native.KerasQdqFiniteBounds, {"x": a.x(), "axis": a.axes}
    real = a.usually(a.real, st.sampled_from(DTYPES[2:]))
    yield native.KerasQdqChannelMoments, {"x": a.x(), "live": flags["observe"], "R": real}


def check(data, calls, mode):
    a = Arguments(data)
    calls = list(calls(a))
    for op, arguments in calls if mode == "eager" else [calls[a.rng.integers(len(calls))]]:
        tensors = {name: value for name, value in arguments.items() if tf.is_tensor(value)}

        def run(tensors, op=op, arguments=arguments):
            return tf.nest.flatten(op(**arguments | tensors))[0]

        if mode != "eager":
            specs = {
                name: tf.TensorSpec(value.shape if mode == "graph" else None, value.dtype)
                for name, value in tensors.items()
            }
            run = tf.function(run, input_signature=[specs], autograph=False)
        try:
            output = run(tensors)
        except (tf.errors.InvalidArgumentError, ValueError):
            continue
        except TypeError as error:  # How TensorFlow refuses mixed types while it builds a graph.
            assert "not match type" in str(error)
            continue
        if "bounds" in op.__name__:
            assert output.shape == [2, *a.channels] or a.axis < 0
        else:
            assert output.shape == (a.shape[-1:] if "moments" in op.__name__ else a.shape)


@pytest.mark.parametrize("mode", ["eager", "graph", "graph of unknown shapes"])
@examples(40)
@given(st.data())
def test_the_public_ops_survive_any_arguments(kernels, mode, data):
    check(data, public_calls, mode)


@pytest.mark.parametrize("mode", ["eager", "graph", "graph of unknown shapes"])
@examples(80)
@given(st.data())
def test_the_native_kernels_survive_any_arguments(native, mode, data):
    check(data, native_calls, mode)


def test_an_empty_tensor_may_have_any_number_of_channels(native):
    x = tf.reshape(tf.zeros([0]), tf.constant([0, 2**61, 2], tf.int64))
    assert ops.quantize_and_dequantize(x, axis=1).shape == x.shape


def test_shapes_are_checked_when_they_are_known_only_at_run_time(kernels):
    @tf.function(input_signature=[tf.TensorSpec(None)] * 2)
    def run(x, high):
        return ops.quantize_and_dequantize(x, -high, high, axis=1)

    with pytest.raises(tf.errors.InvalidArgumentError, match="must have shape"):
        run(tf.ones([2, 3]), tf.ones([1]))


def test_integers_are_refused(kernels):
    with pytest.raises(tf.errors.InvalidArgumentError, match="cast the input"):
        ops.quantize_and_dequantize([1, 2])


def test_threads_may_share_an_op():
    @tf.function
    def step(x):
        def op(x, offset):
            fmt = IntType(-8, 7, False)
            return quantize(x, [0, 0], fmt, observe=1, affine=Affine(offset)).y ** 2

        return gradients(op, x, tf.ones(24))

    rng = np.random.default_rng(0)
    batches = [tf.constant(rng.normal(size=(12_000, 24)), tf.float32) for _ in range(4)] * 6
    expected = [step(x) for x in batches]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for (dx, d_offset), alone in zip(pool.map(step, batches), expected, strict=True):
            assert_equal(dx, alone[0])
            assert_equal(d_offset, alone[1])
