"""Strategies and comparisons that the op tests share."""

import numpy as np
import tensorflow as tf
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

DTYPES = [tf.float16, tf.bfloat16, tf.float32, tf.float64]
MODES = {
    "eager": lambda function: function,
    "graph": lambda function: tf.function(function, autograph=False),
    "xla": lambda function: tf.function(function, autograph=False, jit_compile=True),
}

generators = st.integers(0, 2**32).map(np.random.default_rng)
round_modes = st.sampled_from(["HALF_TO_EVEN", "HALF_UP"])
shapes = st.lists(st.sampled_from([1, 2, 3, 5, 16, 17, 40]), min_size=1, max_size=3)


def examples(count):
    """The same examples on every run."""
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def spoil(rng, x):
    """Sprinkles values that are not finite, and zeros."""
    odd = rng.choice([np.nan, np.inf, -np.inf, 0.0], x.shape)
    return np.where(rng.random(x.shape) < 0.1, odd, x)


def as_float64(value):
    return np.asarray(value).astype(np.float64)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(as_float64(actual), as_float64(expected), strict=True)


def assert_close(actual, expected, tolerance=1e-5):
    """Close, relative to the largest expected value: a sum's error does not shrink with the sum."""
    actual, expected = as_float64(actual), as_float64(expected)
    size = np.max(np.abs(expected), initial=1.0, where=np.isfinite(expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * size, strict=True)


def gradients(function, *inputs, upstream=None):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = function(*inputs)
    return tape.gradient(output, inputs, upstream)


def op_types(concrete_function):
    graph = concrete_function.graph.as_graph_def()
    nested = (node for function in graph.library.function for node in function.node_def)
    return [node.op for node in (*graph.node, *nested)]
