"""Plain C computes every kind of layer as `predict` does, under ASan and UBSan."""

import subprocess

import checks
import composite_kinds
import keras
import numpy as np
import pytest
import recurrent_cases
import target_cases
import target_table
import tensorflow as tf
import zoo
from c_cases import SCHEMES, assert_exact, exported, low_bits, run_on
from keras import layers as L
from keras import ops

import keras_qdq as qdq
from keras_qdq._export.program import Program
from keras_qdq._formats import Format, Grid, IntType
from keras_qdq._targets.c.kernels import CKernels, fit_curve
from keras_qdq._targets.kernels import LiveGrid

pytestmark = pytest.mark.filterwarnings("error:`predict` may differ")
slow = pytest.mark.slow


@slow
@pytest.mark.parametrize("scheme", ["int8", "w8a16", "w4a4", "w2a2"])
def test_every_kind_of_the_zoo(scheme, tmp_path):
    model, x = zoo.side_by_side(target_table.KINDS, samples=16)
    q, report = exported(model, x, tmp_path, SCHEMES[scheme])
    assert report.float_ops == []
    assert_exact(q, report, x)


@slow
@pytest.mark.parametrize("family", composite_kinds.FAMILIES)
def test_every_composite_kind(family, tmp_path):
    """The families take turns with the widths, and the inputs reach beyond their ranges."""
    model = composite_kinds.side_by_side(composite_kinds.FAMILIES[family])
    x, number = composite_kinds.data_for(model, 8), list(composite_kinds.FAMILIES).index(family)
    for scheme in ("int8", ["w8a16", low_bits(3), low_bits(5, 6)][number % 3]):
        assert_exact(*exported(model, x, tmp_path, scheme), [1.5 * own for own in x])


@slow
@pytest.mark.parametrize("scheme", ["int8", "w8a16", "w2a2"])
def test_each_kernel_at_random_scales(scheme, tmp_path):
    model = target_cases.kernels()
    x = [checks.normal(1, *port.shape[1:]) for port in model.inputs]
    q = target_cases.targeted(model, x, "c", SCHEMES[scheme])
    for seed in range(2):
        x = target_cases.at_random_scales(q, seed, samples=2)
        report = qdq.export(q, tmp_path / "net.c", max_error=np.inf)
        assert_exact(q, report, x, predict=q.predict_on_batch)  # Traced, unlike the others here.


@slow
@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("lstm_last_and_states", "int8"),
        ("stacked_cells", "w4a4"),
        ("composite_cell", "w8a16"),
        ("masking", "int8"),
        ("convolutions", "w2a2"),
        ("spectrogram", "int8"),
        ("dual_path", "w4a8"),
        ("bidirectional_masked", "w4a4"),
        ("encoder_decoder", "int8"),
    ],
)
def test_recurrences_as_loops_and_as_streams(kind, scheme, tmp_path):
    model, x = recurrent_cases.single(kind, length := 9, samples=3)
    q, report = exported(model, x, tmp_path, SCHEMES[scheme])
    assert_exact(q, report, x)
    if kind in recurrent_cases.STREAMING:
        report = qdq.export(q, tmp_path / "net.c", streaming=True, verify=x, max_error=np.inf)
        assert report.identical_fraction == 1
        steps = run_on("host", report, x.reshape(-1, 1, x.shape[-1]), steps=length).outputs
        for whole, own in zip(keras.tree.flatten(q(x)), steps, strict=True):
            own = own.reshape(len(x), length, -1)
            np.testing.assert_array_equal(
                np.ravel(own if whole.ndim > 2 else own[:, -1]), np.ravel(whole)
            )


@pytest.mark.parametrize("scheme", ["int8", pytest.param(low_bits(3), marks=slow)], ids=["8", "3"])
def test_a_convnet_with_a_batch_of_three(scheme, tmp_path):
    x = checks.normal(6, 8, 8, 1)
    assert_exact(*exported(zoo.randomize(zoo.convnet()), x, tmp_path, scheme, batch_size=3), x)


def test_each_layer_has_its_own_widths(tmp_path):
    widths = [(2, 7), (7, 2), (8, 16), (3, 5), (6, 3), (4, 16), (5, 4)]
    model = checks.chain((5, 9), *(L.Dense(11, name=f"dense{n}") for n in range(len(widths))))
    rules = [qdq.Rule(f"dense{n}", low_bits(*pair)) for n, pair in enumerate(widths)]
    x = checks.normal(8, 5, 9)
    assert_exact(*exported(model, x, tmp_path, rules=rules), x)


def test_two_grids_that_differ_only_in_their_width_stay_apart():
    narrow, wide = (Grid.of(Format(IntType.of_width(n, symmetric=True)), 0.5) for n in (4, 8))
    assert not narrow.equals(wide)


def test_indices_flags_and_moves(tmp_path):
    x, ids = keras.Input((4, 4, 8)), keras.Input((5,), dtype="int32")
    y = L.Dense(8)(x)
    outputs = {
        "to_space": ops.depth_to_space(y, 2) if hasattr(ops, "depth_to_space") else y,
        "reflected": ops.pad(y, [(0, 0), (2, 1), (0, 3), (0, 0)], "reflect"),
        "tiled": ops.tile(y[:, ::-2, 1], (1, 2, 3)),
        "wide_index": ops.cast(ops.argmin(y, 1), "int64"),
        "arithmetic": ops.abs(-ids) * 3 + ids // 3 - ids % -4 + ops.sign(ids),
        "flags": ops.logical_or(ops.logical_not(ids > 2), ops.any(ops.equal(ids, 7), 1, True)),
        "count": ops.sum(ops.cast(ops.cast(ids, "bool"), "int32"), 1),
        "rows": ops.take(y[:, 0, 0], ids[0], axis=1),
        "same": ids,
    }
    data = [checks.normal(1, 4, 4, 8), np.int32([[0, 7, -3, 5, -8]])]
    assert_exact(*exported(keras.Model([x, ids], outputs), data, tmp_path), data)


def test_an_id_beyond_its_table_takes_the_nearest_row(tmp_path):
    model, ids = checks.chain((4,), L.Embedding(10, 3), dtype="int32"), np.int32([[9, 9, 0, 8]])
    q, report = exported(model, ids, tmp_path, "w4a4")
    beyond = np.int32([[10, 2**31 - 1, -(2**31), -2]])
    np.testing.assert_array_equal(run_on("host", report, beyond).outputs[0], q(ids))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_an_input_is_converted_behind_its_normalization(dtype, tmp_path):
    """Each column has a range of its own, which one grid could not hold."""
    spread = np.float32([100, 20, 1] if dtype == "uint8" else [1e4, 1, 1e-3])
    x = ((np.abs(checks.normal(200, 3)).clip(0, 1.5) + 1) * spread).astype(dtype)
    norm = L.Normalization(mean=x.mean(0), variance=x.var(0))
    model = checks.chain((3,), norm, L.Dense(4), dtype=dtype)
    q, report = exported(model, x, tmp_path)
    assert report.inputs[0].dtype == dtype and checks.snr(q, model, x) > 30
    assert ("normalization" in report.float_conversions) == (dtype == "float32")
    if dtype == "float32":
        assert "only to convert" in str(report)
        fast = subprocess.run(["gcc", "-Ofast", "-fsyntax-only", report.path], capture_output=True)
        assert b"without -ffast-math" in fast.stderr
        x[:3, 0] = np.inf, -np.inf, 3e38
    assert_exact(q, report, x)


@pytest.mark.parametrize(("largest", "scheme"), [(9, "int8"), (2**23, "int8"), (2**31 - 1, "w4a4")])
def test_integers_of_32_bits_are_quantized_without_floats(largest, scheme, tmp_path):
    model = checks.chain((2000,), L.Rescaling(1 / largest), L.Dense(3), dtype="int32")
    x = np.random.default_rng(0).integers(-largest // 3, largest, (4, 2000), np.int32)
    q, report = exported(model, x, tmp_path, scheme)
    assert (report.inputs[0].dtype, report.float_conversions) == ("int32", [])
    x[0, :2] = -(2**31), 2**31 - 1
    assert_exact(q, report, x)


def test_channels_that_are_dead_or_that_saturate(tmp_path):
    model, x = checks.chain((300,), L.Dense(6)), checks.normal(16, 300)
    kernel, _ = model.get_weights()
    model.set_weights([kernel * [1, 1e-12, 0, 1e-6, 1, 1e4], np.float32([0, 1, -2, 3, 0, 0])])
    q = target_cases.targeted(model, x, "c")
    checks.fake_quants(q)[-1].bounds.assign([-4, 4])
    assert_exact(q, qdq.export(q, tmp_path / "net.c", max_error=np.inf), x)
    np.testing.assert_allclose(q(x)[:, 1:4], model(x)[:, 1:4], atol=0.65 * 8 / 255)


@pytest.mark.parametrize("scheme", ["int8", "w8a16"])
def test_the_arithmetic_is_as_near_to_the_simulation_as_rounding_is(scheme):
    """So `predict` and the C do not merely share a fault."""
    model = target_cases.kernels(skipped=["requantize"])
    x = [checks.normal(2, *port.shape[1:]) for port in model.inputs]
    q = target_cases.targeted(model, x, None, scheme)
    simulated = q(x)
    qdq.set_target(q, "c")
    outputs = Program(q, None, None).outputs()
    for (name, exact), output in zip(sorted(q(x).items()), outputs, strict=True):
        assert np.rint(np.abs(exact - simulated[name]).max() / output.step) <= 1, name


@pytest.mark.parametrize(
    ("function", "most_knots"), [(tf.tanh, 1000), (tf.math.rsqrt, 1500), (tf.floor, 9000)]
)
def test_a_curve_is_within_a_step_of_its_function(function, most_knots):
    wide = IntType.of_width(16, symmetric=True)
    x, y = (
        LiveGrid.of(wide, 8 / 2**15),
        LiveGrid.of(wide, (1 if function is tf.tanh else 64) / 2**15),
    )
    exact = CKernels().true_table(x.points(), y, function)
    fitted, counts = fit_curve(exact)
    assert np.abs(fitted - exact).max() <= 1 and np.sum(counts) < most_knots
